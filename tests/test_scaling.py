"""Policies, providers' faults, consolidation and time limits, on a virtual clock."""

import pytest
from test_decisions import cluster, finish, started

from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.errors import Unschedulable
from ebbtide.model.nodes import NodeState
from ebbtide.scaling.policy import Fixed, Policy, Waterfall
from ebbtide.simulation.provider import Conduct, Instance, Service, SimManager
from ebbtide.simulation.world import World, node_type


def fleet(policy=None, durable=False, **types):
    world = World(settings=HeadSettings(fit_timeout=0, durable=durable), policy=policy)
    managers = [
        world.manage(
            node_type(name, **{k: v for k, v in kind.items() if k != "by"}), kind.get("by")
        )
        for name, kind in types.items()
    ]
    return world, world.client(), *managers


def sizes(*managers):
    return [len(manager.instances) for manager in managers]


def why(world, client):
    question = client.ask(m.GetStatus)
    world.run(1, until=lambda: question in client.answers)
    return client.answers[question].value["waiting"][0]["reason"]


def test_a_waterfall_grows_by_priority_then_cost_and_shrinks_in_reverse():
    common = {"max_nodes": 2, "idle_timeout": 5}
    world, client, *managers = fleet(
        Waterfall(),
        demand={"cost": 3} | common,
        spot={"cost": 1} | common,
        own={"cost": 9, "priority": 1} | common,
    )
    items = []
    for expected in ([0, 0, 2], [0, 2, 2], [2, 2, 2]):
        items += client.submit(100, 2)
        world.run(2)
        assert sizes(*managers) == expected
    finish(world, items)
    for streams, expected in ((4, [0, 2, 2]), (2, [0, 0, 2])):
        for _ in range(20):
            finish(world, client.submit(1, streams))
        assert sizes(*managers) == expected


@pytest.mark.parametrize("policy", [Policy(), Waterfall()])
def test_plain_work_starts_a_gpu_node_only_when_no_cheaper_type_can_grow(policy):
    world, client, gpu, cpu, zoned = fleet(
        policy,
        gpu={"gpu": 1, "cost": 5, "priority": 1, "max_nodes": 3},
        cpu={"cost": 1, "max_nodes": 2},
        zoned={"cost": 2, "labels": {"zone": "b"}, "max_nodes": 1},
    )
    for options, expected in (
        ({}, [0, 1, 0]),
        ({"labels": {"zone": "b"}}, [0, 1, 1]),
        ({"gpu": 1}, [1, 1, 1]),
        ({}, [1, 2, 1]),
        ({}, [2, 2, 1]),
    ):
        client.submit(100, **options)
        world.run(2)
        assert sizes(gpu, cpu, zoned) == expected


def test_on_demand_takes_the_type_that_serves_the_work_most_cheaply():
    for count, expected in ((1, [0, 1]), (8, [1, 0])):
        world, client, *managers = fleet(
            big={"cpu": 8, "cost": 4}, small={"cost": 1, "max_nodes": 8}
        )
        client.submit(100, count)
        world.run(2)
        assert sizes(*managers) == expected


def test_a_fixed_size_and_a_policy_of_ones_own():
    class Sentimental(Policy):
        def may_remove(self, node, kind):
            return not node.endswith("-1")

    world, _, manager = fleet(Fixed(), only={"max_nodes": 3})
    world.run(100)
    assert len(manager.launches) == 3 and not manager.stops
    world, client, manager = fleet(Sentimental(), only={"max_nodes": 3})
    finish(world, client.submit(5, 3))
    world.run(100)
    assert list(manager.instances) == ["only-c-1"]


def test_spare_nodes_are_kept_warm_beyond_the_work():
    world, manager, client = cluster(Conduct(boot_s=(20, 20)), max_nodes=4, spare_nodes=2)
    world.run(100)
    asked_at, items = world.now, client.submit(50, 1)
    world.run(30)
    assert started(items[0]) - asked_at < 0.1 and len(world.nodes) == 3
    world.run(200)
    assert len(world.nodes) == 2 and len(manager.launches) == 3


@pytest.mark.parametrize(
    ("fault", "reason", "within_s"),
    [("refusals", "over quota", 1), ("blocks", "no such image", 3), ("duds", "no capacity", 62)],
)
def test_s22_launches_fall_through_and_the_first_type_is_used_again(fault, reason, within_s):
    world, client, first, second = fleet(
        Waterfall(),
        first={"priority": 1, "max_nodes": 2, "labels": {"a": "1"}, "by": Conduct(**{fault: 1.0})},
        second={"max_nodes": 2},
    )
    items = client.submit(1, 2)
    finish(world, items, within_s + 1)
    pinned = client.submit(1, labels={"a": "1"})
    for _ in range(300):
        world.run(1)
        assert len(first.instances) <= 2
    assert reason in why(world, client) and len(first.service.attempts) < 16
    setattr(first.conduct, fault, 0.0)
    finish(world, pinned, 700)
    world.run(10)
    finish(world, items := client.submit(1, 2))
    assert {item.runs[0].node.split("-")[0] for item in items} == {"first"}
    assert len(second.launches) == 2


def test_s24_lag_throttling_and_gaps_in_listings_change_nothing():
    conduct = Conduct(lag_s=10, throttles=0.33, flickers=0.5)
    world, manager, client = cluster(conduct, max_nodes=9)
    finish(world, items := client.submit(100, 3, retries=0))
    assert len(manager.launches) == 3 and not manager.stops and len(items) == 3
    assert world.run(100, until=lambda: not manager.instances)


def test_launches_keep_to_the_rate_limit_and_waste_none_of_it():
    world, manager, client = cluster(Conduct(calls_per_s=20, duds=1.0), max_nodes=200)
    client.submit(1000, 200)
    world.run(11)
    attempts = manager.service.attempts
    assert len(attempts) == 200 and attempts[-1] - attempts[0] == pytest.approx(199 / 20, rel=0.01)


def test_an_orphan_is_stopped_but_not_by_a_manager_that_has_been_replaced():
    world, client, old = fleet(durable=True, only={"by": Conduct(apart=True), "max_nodes": 2})
    world.abandoned.add("only-c-77")
    old.instances["only-c-77"] = Instance(0.0)
    assert world.run(4, until=lambda: not old.instances)
    old.ends["head"].mute = old.ends["head"].other.mute = True
    old.machine._embedded = True  # So it never finds out.
    world.run(20)
    old.succeed()
    world.run(1)
    finish(world, client.submit(30, retries=0))


def test_a_second_manager_of_one_type_is_refused():
    world, _, first = fleet(durable=True, only={"by": Conduct(apart=True)})
    second = SimManager(world, first.type, Conduct(), Service())
    world.run(1)
    assert first.alive and not second.alive


def test_a_spot_notice_starts_a_drain_and_a_replacement_beyond_the_maximum():
    world, manager, client = cluster(Conduct(boot_s=(20, 20)), max_nodes=1)
    [item] = client.submit(1000)
    world.run(30)
    manager.give_notice(manager.launches[0], 120)
    world.run(1.1)
    assert len(manager.launches) == 2
    world.run(120)
    assert item.runs[1].started_at - item.runs[0].started_at < 10 + 120 + 1


def test_no_call_is_cut_off_by_a_time_limit_that_could_be_foreseen():
    for options in ({"timeout": 200}, {}):
        world, manager, client = cluster(Conduct(lifetime_s=1000), max_nodes=2)
        finish(world, items := client.submit(170, 40, **options), 10_000)
        assert {len(item.runs) for item in items} == {1} and len(manager.launches) <= 10


def test_work_avoids_a_node_that_expires_first_and_says_when_all_would():
    world, client, _ = fleet(only={"by": Conduct(lifetime_s=1000), "max_nodes": 2, "cpu": 2})
    [first] = client.submit(850)
    world.run(500)
    finish(world, [later := client.submit(1, timeout=600)[0], short := client.submit(1)[0]])
    assert short.runs[0].node == first.runs[0].node != later.runs[0].node
    [endless] = client.submit(1, timeout=5000)
    world.run(1)
    assert isinstance(endless.outcome, Unschedulable) and "timeout is too long" in str(
        endless.outcome
    )


def scattered(**options):
    """Two nodes of two CPUs, with one actor of one CPU on each."""
    world, manager, client = cluster(cpu=2, max_nodes=2, idle_timeout=5)
    actors = []
    for _ in range(4):
        actors.append(client.actor(cpu=1, **options))
        finish(world, client.submit(0.1, to=actors[-1]))
    for actor in actors[::2]:
        client.ask(m.KillActor, actor.id)
    return world, manager, client, actors[1::2]


def test_consolidation_moves_actors_together_and_stops_a_node():
    world, manager, client, actors = scattered(movable=True)
    world.run(4.9)
    assert not manager.stops
    world.run(3)
    assert len(manager.stops) == 1 and len(manager.launches) == 2
    finish(world, [client.submit(0.1, to=actor)[0] for actor in actors])
    assert [actor.lives for actor in actors] == [1, 1]


@pytest.mark.parametrize("options", [{}, {"movable": True, "placement": "spread"}])
def test_consolidation_leaves_what_must_stay(options):
    world, _, _, actors = scattered(**options)
    world.run(100)
    assert len(world.nodes) == 2 and [actor.copies for actor in actors] == [1, 1]


def test_consolidation_is_called_off_when_an_actor_cannot_move():
    world, manager, _, actors = scattered(movable=True)
    for actor in actors:
        actor.restorable = False
    world.run(100)
    states = {member.state for member in world.head.machine.fleet.members.values()}
    assert states == {NodeState.READY} and not manager.stops
    assert [actor.copies for actor in actors] == [2, 2]


def test_consolidation_is_called_off_when_the_node_is_wanted():
    world, manager, client = cluster(cpu=2, max_nodes=2, idle_timeout=5)
    for seconds in (1000, 3, 1000, 3):
        client.submit(seconds)
        world.run(0.5)
    members = world.head.machine.fleet.members.values()
    assert world.run(20, until=lambda: any(n.state is NodeState.DRAINING for n in members))
    finish(world, client.submit(10, 2), 10.1)
    assert len(manager.launches) == 2


def test_consolidation_counts_no_room_twice():
    world, _, client = cluster(cpu=4, max_nodes=3, idle_timeout=5)
    for seconds in (1000, 1000, 20, 20, 1000, 1000, 20, 20, 1000, 1000, 40, 40):
        client.submit(seconds)
        world.run(0.5)
    world.run(100)
    states = [member.state for member in world.head.machine.fleet.members.values()]
    assert sorted(states) == [NodeState.DRAINING, NodeState.READY, NodeState.READY]
