"""Virtual clusters, fair shares, reservations and preemption, on a virtual clock."""

import statistics

import pytest
from test_decisions import cluster, finish, fixed, started

from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.errors import WorkerLost
from ebbtide.simulation.provider import Conduct

NOTICE_S = HeadSettings().preemption_notice


def team(world, admin, name, guarantee, limit, lend=False, divisible=False):
    answer = admin.await_answer(
        m.CreateCluster, name, {"sim": (guarantee, limit)}, divisible, lend, 2
    )
    assert answer.error is None
    return world.client(cluster=name)


def describe(world, name):
    return world.head.machine.clusters.describe([name], world.now)[0]


def places(world):
    return sorted(node.account.cluster for node in world.nodes.values())


def test_s14_nodes_leave_a_virtual_cluster():
    world, _, admin = fixed(4, Conduct(boot_s=(20, 20)))
    team(world, admin, "v", 3, 3)
    world.run(0.05)
    assert places(world) == ["", "v", "v", "v"]
    held = admin.actor(cpu=1)
    finish(world, admin.submit(0.1, to=held))
    admin.await_answer(m.UpdateCluster, "v", {"sim": (2, 2)})
    head = world.head.machine
    next(n for n in world.nodes.values() if head.fleet.members[n.name].heading == "v").crash()
    for _ in range(50):
        nodes = admin.await_answer(m.GetStatus).value["nodes"]
        assert len({node["id"] for node in nodes}) == len(nodes)
    world.run(0.1)
    assert places(world) == ["", "v", "v"] and not describe(world, "v").shortfall
    next(node for node in world.nodes.values() if node.account.cluster == "v").crash()
    world.run(1)
    assert describe(world, "v").shortfall == {"sim": 1} and "booting" in describe(world, "v").reason
    world.run(25)
    assert places(world) == ["", "", "v", "v"]


def test_it_grows_from_free_nodes_then_the_provider_and_gives_back_what_is_idle():
    world, manager, admin = cluster(min_nodes=2, max_nodes=6, idle_timeout=5)
    client = team(world, admin, "a", 1, 4)
    items = client.submit(10, 8)
    world.run(2)
    assert places(world) == ["a"] * 4 and len(manager.launches) == 4
    finish(world, items)
    world.run(2)
    assert places(world) == ["", "", "", "a"]
    world.run(5)
    assert places(world) == ["", "a"]


def test_a_guarantee_takes_busy_nodes_but_prefers_one_that_falls_idle():
    world, _, admin = fixed(2)
    items = [*admin.submit(5), *admin.submit(1000, priority=1)]
    world.run(1)
    client = team(world, admin, "a", 1, 1)
    finish(world, client.submit(1), seconds=5.2)
    finish(world, items)
    assert [len(item.runs) for item in items] == [1, 1]


def test_work_that_lands_on_a_node_as_it_leaves_runs_once_and_in_its_own_cluster():
    for offset in range(-10, 20):
        world, _, admin = fixed(2)
        client = team(world, admin, "a", 2, 2)
        world.run(1)
        finish(world, client.submit(0.01, 2))
        world.run(0.2)
        world.network.after(0.001 + offset * 0.0001, lambda c=client: c.submit(1, 4, retries=0))
        world.run(0.001)
        admin.ask(m.UpdateCluster, "a", {"sim": (1, 1)})
        world.run(0.01)
        admin.ask(m.UpdateCluster, "a", {"sim": (1 + offset % 2,) * 2})
        finish(world, client.items)
        assert {len(item.runs) for item in client.items} == {1}


def test_a_drain_that_is_called_off_waits_for_goodbyes_to_be_answered():
    world, _, admin = fixed(1)
    client = team(world, admin, "a", 1, 1)
    finish(world, client.submit(0.01))
    [node] = world.nodes.values()
    client.pause(3)
    admin.await_answer(m.UpdateCluster, "a", {"sim": (0, 0)})
    world.run(1)
    admin.await_answer(m.UpdateCluster, "a", {"sim": (1, 1)})
    world.run(1)
    assert not node.account.open
    finish(world, client.submit(0.1, 3, retries=0), seconds=2)


def test_a_deadline_cuts_calls_off_for_free_or_names_the_cause():
    world, _, admin = fixed(2, cpu=2)
    client = team(world, admin, "a", 1, 1)
    world.rushed.add("a")
    [patient], [once] = client.submit(100, retries=1), client.submit(100, retries=0)
    world.run(1)
    admin.await_answer(m.UpdateCluster, "a", {"sim": (0, 0)}, None, None, None, 2.0)
    world.run(2.5)
    assert isinstance(once.outcome, WorkerLost) and "the limit of a is 0" in str(once.outcome)
    admin.await_answer(m.UpdateCluster, "a", {"sim": (1, 1)})
    finish(world, [patient])


def test_lent_nodes_take_only_tasks_with_retries_and_come_back_by_the_deadline():
    world, _, admin = fixed(3)
    lender, borrower = team(world, admin, "a", 2, 2, lend=True), team(world, admin, "b", 1, 3)
    once, actor = borrower.submit(5, 3, retries=0), borrower.actor(cpu=1)
    world.run(4)
    assert places(world) == ["a", "a", "b"]
    borrower.ask(m.KillActor, actor.id)
    finish(world, once)
    items = borrower.submit(100, 3)
    world.run(1)
    assert places(world) == ["b"] * 3 and len(describe(world, "a").lent) == 2
    assert not describe(world, "a").shortfall
    finish(world, lender.submit(1), seconds=3.1)
    finish(world, items)
    assert sorted(len(item.runs) for item in items) == [1, 1, 2]
    world.run(2)
    assert places(world) == ["a", "a", "b"]


def test_lending_halves_the_wait_of_teams_that_burst_at_different_times():
    def mean_wait(lend):
        world, _, admin = fixed(8)
        teams, waits = [team(world, admin, f"t{n}", 2, 8, lend) for n in range(4)], []
        for client in teams:
            asked_at, items = world.now, client.submit(5, 24)
            world.run(20)
            assert sorted(map(started, filter(lambda i: i.runs, items)))[1] - asked_at < 2.1
            waits.append((asked_at, items))
        finish(world, [item for _, items in waits for item in items])
        return statistics.mean(i.runs[-1].started_at - at for at, items in waits for i in items)

    assert mean_wait(lend=True) < mean_wait(lend=False) / 2


def test_jobs_of_a_divisible_cluster_take_turns_and_give_their_nodes_back():
    world, _, admin = fixed(4)
    client, jobs = team(world, admin, "a", 1, 3, divisible=True), world.head.machine.jobs
    names = [f"job-0000000{n}" for n in range(3)]
    for name, count in zip(names, (2, 2, 1), strict=True):
        client.job(name, {"sim": count})
    world.run(1)
    assert places(world) == ["", "", *[f"a/{names[0]}"] * 2]
    assert [jobs.describe(name, world.now).reason for name in names[1:]] == [
        "it needs 2 sim, and other jobs have 2 of the 3 that virtual cluster a can give",
        f"it is behind {names[1]}",
    ]
    for node in [node for node in world.nodes.values() if node.workers]:
        node.take_away()
    world.run(2)
    assert [jobs.all[name].state for name in names] == ["failed", "running", "running"]
    for name in names:
        admin.ask(m.StopJob, name)
    world.run(13)
    assert places(world) == ["", "", "", "a"]


def test_jobs_of_two_clusters_never_hold_a_part_each():
    world, _, admin = fixed(3)
    x, y = (team(world, admin, name, 0, 3, divisible=True) for name in "xy")
    jobs, names = world.head.machine.jobs, [f"job-0000000{n}" for n in range(3)]
    for client, name, count in zip((x, y, x), names, (2, 2, 3), strict=True):
        client.job(name, {"sim": count})
    for name in names:
        assert world.run(15, until=lambda name=name: jobs.all[name].state == "running")
        admin.ask(m.StopJob, name)


def test_a_job_that_the_limits_no_longer_allow_holds_up_no_other():
    world, _, admin = fixed(3)
    client, jobs = team(world, admin, "a", 0, 3, divisible=True), world.head.machine.jobs
    for number, count in enumerate((1, 3, 1)):
        client.job(f"job-0000000{number}", {"sim": count})
    admin.await_answer(m.UpdateCluster, "a", {"sim": (0, 2)})
    world.run(1)
    assert [job.state for job in jobs.all.values()] == ["running", "waiting", "running"]
    assert "at most 2 sim, not 3" in jobs.describe("job-00000001", world.now).reason


def test_a_loan_gives_way_to_a_node_that_takes_any_task():
    world, _, admin = fixed(2)
    team(world, admin, "a", 1, 1, lend=True)
    borrower = team(world, admin, "b", 0, 1)
    admin.submit(5)
    world.run(1)
    borrower.submit(0.1, 200)
    world.run(2)
    finish(world, borrower.submit(1, retries=0), seconds=4)
    assert max(member.term for member in world.head.machine.fleet.members.values()) < 5


@pytest.mark.parametrize(("cpu", "seconds"), [(2, 0.05), (4, 0.2), (7, 0.05), (20, 1.0)])
def test_users_share_by_weight_however_few_the_cpus(cpu, seconds):
    world, _, _ = fixed(1, cpu=cpu)
    span = 300 * seconds + 30
    count = int(span * cpu / seconds)
    clients = [world.client(token=world.user(f"u{weight}", weight)) for weight in (1, 2, 4)]
    floods = [client.submit(seconds, count) for client in clients]
    world.run(span)
    counts = [sum(item.outcome is not None for item in items) for items in floods]
    assert counts == pytest.approx([sum(counts) * n / 7 for n in (1, 2, 4)], rel=0.05)
    assert sum(counts) > 0.95 * count


def test_more_clients_win_a_user_no_more_and_dominant_resources_count():
    world, _, _ = fixed(1, cpu=12, gpu=4)
    alice, bob = world.user("alice", 1), world.user("bob", 1)
    floods = [world.client(token=alice).submit(0.5, 1000) for _ in range(2)]
    floods.append(world.client(token=bob).submit(0.5, 1000, cpu=2, gpu=1))
    world.run(50)
    counts = [sum(item.outcome is not None for item in items) for items in floods]
    assert counts == pytest.approx([360, 360, 240], rel=0.06)


@pytest.mark.parametrize("declared", [True, False])
def test_s11_small_work_fills_in_around_a_reservation(declared):
    world, _, client = fixed(1, cpu=4)
    [long] = client.submit(100, timeout=101 if declared else None, cpu=0.9)
    world.run(1)
    [large] = world.client().submit(1, cpu=4)
    small = world.client().submit(0.5, 1000, timeout=1 if declared else None)
    finish(world, [large])
    assert started(large) - long.settled_at < 0.6
    assert sum(item.outcome is not None for item in small) > 0.8 * 3 * 200


def test_preemption_kills_the_fewest_after_a_notice_and_spends_no_retry():
    world, _, client = fixed(2, cpu=4)
    first, second = world.nodes
    small = client.submit(100, 4, preemptible=True, retries=1, node=first)
    mixed = [client.submit(100, cpu=n, preemptible=True, retries=1, node=second)[0] for n in (3, 1)]
    world.run(1)
    for _ in range(3):
        asked_at, urgent = world.now, world.client().submit(1, cpu=3, priority=1)
        finish(world, urgent)
        assert started(urgent[0]) - asked_at == pytest.approx(NOTICE_S, abs=0.1)
        world.run(1)
    finish(world, small + mixed)
    assert [len(item.runs) for item in small + mixed] == [1, 1, 1, 1, 4, 1]


@pytest.mark.parametrize(("preemptible", "priority"), [(False, 1), (True, 0)])
def test_nothing_else_is_killed_for_priority(preemptible, priority):
    world, _, client = fixed(1)
    [victim] = client.submit(100, preemptible=preemptible)
    world.run(1)
    finish(world, world.client().submit(1, priority=priority))
    assert len(victim.runs) == 1 and victim.outcome == "done"


def test_a_notice_is_withdrawn_with_its_cause_and_an_actor_restarts_for_free():
    world, _, client = fixed(1)
    actor = client.actor(cpu=1, preemptible=True, restarts=1)
    finish(world, client.submit(0.1, to=actor))
    [urgent] = client.submit(1, priority=1)
    world.run(NOTICE_S - 1)
    client.cancel(urgent)
    world.run(10)
    assert actor.lives == 1
    for _ in range(3):
        finish(world, client.submit(1, priority=1))
        world.run(2)
    assert actor.lives == 4
