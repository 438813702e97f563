"""Scheduling and scaling on a virtual clock, through the real state machines."""

from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD
from ebbtide.model.nodes import NodeState
from ebbtide.model.options import terms_of
from ebbtide.node.pool import WORKER_IDLE_S
from ebbtide.scheduling.request import TURN_S
from ebbtide.simulation.provider import Conduct
from ebbtide.simulation.world import World, node_type


def cluster(conduct=None, settings=None, **kind):
    world = World(settings=settings)
    manager = world.manage(node_type(**kind), conduct)
    world.run(
        60, until=lambda: len(world.head.machine.membership.sessions) == kind.get("min_nodes", 0)
    )
    return world, manager, world.client()


def fixed(nodes, conduct=None, **kind):
    return cluster(conduct, min_nodes=nodes, max_nodes=nodes, **kind)


def finish(world, items, seconds=3600):
    assert world.run(seconds, until=lambda: all(item.outcome for item in items))
    assert {item.outcome for item in items} == {"done"}


def started(item):
    return item.runs[0].started_at


def states(world):
    return [member.state for member in world.head.machine.fleet.members.values()]


def test_s11_a_large_task_is_not_starved_by_small_ones():
    for same_client in (True, False):
        world, _, client = fixed(1, cpu=4)
        stream = client.submit(1.0, 200)
        world.run(3.3)
        asked_at = world.now
        [large] = (client if same_client else world.client()).submit(1.0, cpu=4)
        finish(world, [large])
        assert started(large) - asked_at < TURN_S * 1.25 + 1.0 + 0.05
        finish(world, stream)


def test_s11_urgent_work_that_lacks_a_gpu_blocks_no_cpu():
    world, _, client = fixed(1, cpu=4, gpu=1)
    asked_at = world.now
    client.submit(10, 20, gpu=1, priority=5)
    plain = client.submit(10, 3)
    finish(world, plain)
    assert max(map(started, plain)) - asked_at < 0.1


def test_a_large_task_does_not_wait_for_ever_on_the_wrong_node():
    world, _, client = fixed(2, cpu=2)
    client.submit(1000)
    world.run(1)
    client.submit(0.5, 3000)
    world.run(1)
    finish(world, world.client().submit(1, cpu=2), seconds=30)


def test_higher_priority_goes_next():
    world, _, client = fixed(1, cpu=2)
    client.submit(1.0, 100)
    world.run(0.5)
    finish(world, client.submit(1.0, 4, priority=1), seconds=2.6)


def test_many_priorities_run_in_order_and_all_count_as_demand():
    world, _, client = fixed(1)
    client.submit(1.0, priority=1000)
    world.run(0.5)
    items = [client.submit(0.1, priority=n * 37 % 100)[0] for n in range(100)]
    for item in items[:30]:
        client.cancel(item)
    world.run(0.1)
    requests = world.head.machine.scheduler.requests.values()
    assert len(requests) < 20 and sum(request.wanted for request in requests) >= 71
    finish(world, items[30:])
    priorities = [item.terms.shape.priority for item in sorted(items[30:], key=started)]
    assert priorities == sorted(priorities, reverse=True)


def test_two_clients_share_evenly_and_nothing_runs_twice():
    world, _, first = fixed(2, cpu=2)
    flood = first.submit(0.05, 2000)
    world.run(1)
    second = world.client().submit(0.05, 2000)
    world.run(10)
    shares = [
        sum(1 for i in items if i.runs and started(i) > world.now - 9) for items in (flood, second)
    ]
    assert abs(shares[0] - shares[1]) < 0.05 * shares[0]


def test_calls_behind_a_slow_one_move_to_another_node():
    world, _, client = fixed(2, cpu=1)
    finish(world, client.submit(0.0001, 500))
    items = [*client.submit(0.001, 99), *client.submit(1.0, 2), *client.submit(0.001, 99)]
    finish(world, items, seconds=1.2)


def test_s15_slow_stops_take_no_third_victim():
    world, manager, client = fixed(4, Conduct(stop_s=10))
    oldest, *idle, newest = world.nodes
    items = [client.submit(60, node=node)[0] for node in (oldest, newest)]
    world.run(1)
    client.ask(m.SetLimits, "sim", 2, 2)
    finish(world, items)
    assert sorted(manager.stops) == sorted(idle) and len(manager.launches) == 4


def test_s16_work_lands_on_a_leaving_node():
    for offset in range(-10, 30):
        world, _, client = cluster(Conduct(call_s=2), cpu=4, max_nodes=2, idle_timeout=1)
        finish(world, client.submit(0.1))
        ledger = world.head.machine.scheduler.ledger
        world.run(1, until=lambda ledger=ledger: not ledger.leases)
        world.run(1 + offset * 0.0001)
        items = client.submit(3, 4, retries=0)
        finish(world, items)
        assert [len(item.runs) for item in items] == [1] * 4


def test_s18_booting_nodes_count_as_supply():
    world, manager, client = cluster(Conduct(boot_s=(5, 20)), cpu=4, max_nodes=10)
    finish(world, client.submit(100, 16))
    assert len(manager.launches) == 4


def test_s20_announced_losses_cost_no_retry():
    world, manager, client = fixed(2, cpu=1)
    items = client.submit(8, 40, retries=1)
    for _ in range(6):
        world.run(14)
        node = next(iter(world.nodes.values()))
        node.hurt = True
        node.terminate()
        world.run(5)
        if node.alive:
            node.crash()
    finish(world, items)
    assert len(manager.launches) == 8 and any(len(item.runs) > 1 for item in items)
    assert world.head.machine.fleet.pools["sim"].error is None


def test_shrinking_takes_launches_then_idle_nodes_then_busy_ones():
    world, manager, client = fixed(2, Conduct(boot_s=(30, 30)))
    [item] = client.submit(100)
    client.ask(m.SetLimits, "sim", 3, 3)
    world.run(1)
    [idle] = world.nodes.keys() - {item.runs[0].node}
    for size, victim in ((2, manager.launches[2]), (1, idle)):
        client.ask(m.SetLimits, "sim", size, size)
        world.run(2)
        assert manager.stops[-1] == victim
    client.ask(m.SetLimits, "sim", 0, 0)
    world.run(2)
    assert states(world) == [NodeState.DRAINING]
    finish(world, [item])
    assert world.run(2, until=lambda: not states(world))


def test_an_idle_node_goes_after_its_timeout_and_not_before():
    world, manager, client = cluster(idle_timeout=60)
    finish(world, client.submit(1))
    world.run(59.9)
    assert not manager.stops
    world.run(0.4)
    assert manager.stops == manager.launches


def test_no_node_is_launched_for_a_queue_that_will_be_gone_before_it_boots():
    world, manager, client = cluster(Conduct(boot_s=(20, 20)), min_nodes=1, max_nodes=9)
    finish(world, client.submit(0.01))
    finish(world, client.submit(0.01, 300))
    assert len(manager.launches) == 1
    finish(world, client.submit(50, 3))
    assert len(manager.launches) == 3


def test_failing_launches_back_off_and_recover():
    world, manager, client = cluster(Conduct(duds=1.0), boot_timeout=1)
    items = client.submit(1)
    world.run(100)
    assert 3 < len(manager.launches) < 10 and "did not join" in client.warnings[0]
    manager.conduct.duds = 0
    finish(world, items)


def test_a_paused_head_takes_no_node_for_dead():
    world, manager, _ = fixed(2)
    world.head.pause(100)
    world.run(200)
    assert states(world) == [NodeState.READY] * 2 and len(manager.launches) == 2


def test_idle_workers_are_reused_and_then_reaped():
    world, _, client = fixed(1)
    [node] = world.nodes.values()
    for _ in range(2):
        finish(world, client.submit(1))
        world.run(WORKER_IDLE_S - 1)
        assert list(node.workers) == ["worker-1"]
    world.run(2)
    assert not node.workers


def is_ready(client, group):
    return getattr(client.news.get(group.id), "ready", False)


def test_s9_broken_groups_do_not_hold_each_other_up():
    world = World()
    for _ in range(4):
        world.start_node(node_type())
    client = world.client()
    older, younger = (client.group([{"cpu": 1}] * 2) for _ in range(2))
    assert world.run(1, until=lambda: is_ready(client, older) and is_ready(client, younger))
    doomed = [client.news[group.id].nodes[0] for group in (older, younger)]
    for node in [node for node in world.nodes.values() if node.machine.id in doomed]:
        node.crash()
    world.run(2)
    assert is_ready(client, older) and client.news[younger.id].nodes == [None, None]


def test_s11_a_group_is_not_starved_by_a_stream_of_tasks():
    world, _, client = fixed(2, cpu=2)
    client.submit(1.0, 1000)
    world.run(2.5)
    group = client.group([{"cpu": 2}, {"cpu": 1}], "strict_spread")
    assert world.run(1.1, until=lambda: is_ready(client, group))


def test_s18_actors_launch_exactly_what_they_need():
    world, manager, client = cluster(Conduct(boot_s=(5, 20)), cpu=4, max_nodes=10)
    actors = [client.actor(cpu=1) for _ in range(16)]
    finish(world, [client.submit(1, to=actor)[0] for actor in actors])
    world.run(100)
    assert len(manager.launches) == 4 and not manager.stops


def test_s19_an_idle_node_is_kept_for_a_group_that_waits():
    world, manager, client = cluster(Conduct(boot_s=(15, 15)), cpu=4, max_nodes=5, idle_timeout=5)
    finish(world, client.submit(1))
    world.run(1)
    group = client.group([{"cpu": 4}] * 2)
    assert world.run(15.1, until=lambda: is_ready(client, group))
    assert len(manager.launches) == 2 and not manager.stops


def test_an_actor_with_no_cpu_keeps_its_node():
    world, manager, client = cluster(idle_timeout=1)
    actor = client.actor(movable=True)
    world.run(100)
    assert len(manager.launches) == 1 and not manager.stops
    client.ask(m.KillActor, actor.id)
    assert world.run(2, until=lambda: manager.stops)


def test_a_rejected_actor_is_placed_again_with_nothing_left_charged():
    world, _, client = fixed(2)
    first, second = world.nodes.values()
    first.pause(1)
    first.terminate()  # It is draining by the time that it reads the proposal.
    [call] = client.submit(0.1, to=client.actor(cpu=1))
    assert [lease.node for lease in world.head.machine.scheduler.ledger.leases.values()] == [
        first.name
    ]
    finish(world, [call])
    assert call.runs[0].node == second.name and len(world.head.machine.scheduler.ledger.leases) == 1


def test_a_node_that_the_head_has_gone_silent_on_stops_serving():
    world, _, _ = fixed(1)
    world.head.pause(1000)
    assert not world.run(HeadSettings().orphan_timeout - 2, until=lambda: not world.nodes)
    assert world.run(4, until=lambda: not world.nodes)


def test_work_that_actors_block_does_not_stop_others_from_getting_their_share():
    world, _, client = fixed(16, cpu=2)
    for _ in range(16):
        client.actor(cpu=1, placement="spread")
    world.run(1)
    for number in range(40):
        client.submit(1, cpu=2, memory=1000 + number)
    world.run(2)
    world.client().submit(1.0, 16 * 60)
    world.run(3)
    asked_at, [item] = world.now, world.client().submit(0.1)
    finish(world, [item])
    assert started(item) - asked_at < 2.5


def test_a_long_timeout_fits_if_any_like_node_has_the_time():
    world = World()
    for lifetime_s in (None, 200):
        world.start_node(node_type(), lifetime_s=lifetime_s)
        world.run(2)
    finish(world, world.client().submit(1, timeout=1000), seconds=5)


def test_groups_that_no_launch_can_help_do_not_stop_growth_for_others():
    world, _, client = fixed(1, cpu=1)
    world.manage(node_type("gpu", cpu=0.5, gpu=1, max_nodes=2))
    for _ in range(260):
        client.group([{"cpu": 1}])
    group = world.client().group([{"gpu": 1}])
    world.run(1)
    assert world.run(60, until=lambda: world.head.machine.groups.all[group.id].ready)


def test_an_absurd_duration_in_a_demand_does_not_stop_the_head():
    world, _, client = cluster(max_nodes=3)
    client.submit(100)
    world.run(20)
    other, want = world.client(), m.Want(1, terms_of({"cpu": 0.5}).shape, 10, 0.0, 1e308)
    world.run(1)
    other.happen(other.machine.send, HEAD, m.Demand([want]))
    world.run(1)
    assert len(states(world)) == 3


def test_leases_granted_twice_during_a_restart_buy_no_node():
    world, _, client = cluster(None, HeadSettings(durable=True), min_nodes=2, max_nodes=3, cpu=1)
    client.submit(1000, retries=0)
    world.run(1)
    [late] = [node for node in world.nodes.values() if node.running]
    world.head.crash()
    late.pause(world.head_downtime_s + 2)  # Meanwhile its call is given a lease on the other node.
    world.run(60, until=lambda: world.head.alive and world.head.machine.scheduler.ledger.leases)
    queued = client.submit(5, priority=-1)
    world.run(60, until=lambda: not world.head.machine.membership.recovering)
    finish(world, queued)
    assert len(world.joined) == 2
