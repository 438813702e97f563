"""The head's figures at a glance, on a virtual clock and on real processes."""

import pytest
from support import Counter, wait_for
from test_decisions import cluster, finish, fixed

from ebbtide.head.meter import MAX_SAMPLES


def test_cost_counts_every_node_and_idleness_what_no_lease_held():
    world, _, client = fixed(2, cpu=4, cost=3.6)
    meter = world.head.machine.meter
    world.run(5)
    before = meter.spending
    finish(world, client.submit(1000, 2))
    after = meter.spending
    assert after.node_seconds - before.node_seconds == pytest.approx(2000, abs=6)
    assert after.cost - before.cost == pytest.approx(2, abs=0.01)
    assert after.idle_cost - before.idle_cost == pytest.approx(1.5, abs=0.01)


def test_history_shows_demand_beside_capacity_and_stays_bounded():
    world, _, client = cluster(cpu=1, max_nodes=2)
    meter = world.head.machine.meter
    items = client.submit(100, 5)
    world.run(50)
    now = meter.latest
    assert (now.total["cpu"], now.used["cpu"], now.wanted["cpu"], now.launches) == (2, 2, 3, 2)
    finish(world, items)
    world.run(5000)
    assert (meter.latest.nodes, meter.latest.drains, meter.latest.wanted) == (0, 2, {})
    seconds = [sample.seconds for sample in meter.history]
    assert seconds == sorted(seconds) and seconds[0] < 5 and len(seconds) <= MAX_SAMPLES


def test_an_overview_puts_trouble_first_and_shows_a_team_only_its_own(start, gate):
    local, admin = start(3, cpu=1)
    admin.virtual_clusters.create("red", nodes={"local": (1, 1)})
    team = local.client(virtual_cluster="red")
    held = [team.submit(gate.hold) for _ in range(3)]
    gate.wait_for(1)
    wait_for(lambda: team.overview().now.wanted.get("cpu") == 2)
    own = team.overview()
    assert (own.now.nodes, own.now.used["cpu"], own.spending.node_seconds) == (1, 1, 0)
    assert {event.virtual_cluster for event in own.events} == {"red"}
    assert (own.virtual_cluster, own.clients, own.now.launches) == ("red", 1, 0)
    assert "limit of 1" in own.waiting[0].reason
    admin.drain(busy := own.nodes[0].node.id)
    whole = admin.overview(rows=1)
    assert [stay.node.id for stay in whole.nodes] == [busy]
    assert "1 still running" in whole.nodes[0].reason and whole.counts["nodes"] >= 3
    gate.open()
    for future in held:
        future.result()


def test_virtual_clusters_are_cut_and_counted_with_those_that_lack_nodes_first(standing):
    standing.head(
        '[[manager]]\nname = "good"\ncpu = 1\n[[manager]]\nname = "bad"\npython = "/no/such/python"'
    )
    with standing.client() as admin:
        admin.virtual_clusters.create("full", {"good": 1})
        admin.virtual_clusters.create("short", {"bad": 1})
        wait_for(lambda: admin.virtual_clusters.get("full").members)
        found = admin.overview(rows=1)
        assert [(c.name, c.shortfall) for c in found.virtual_clusters] == [("short", {"bad": 1})]
        assert found.counts["virtual_clusters"] == 2
    with standing.client(virtual_cluster="full") as team:
        assert [c.members for c in team.overview().virtual_clusters] == [1]
        for listing in (team.overview(), team.status()):
            assert [manager.name for manager in listing.managers] == ["good"]


def test_only_clients_that_have_asked_for_work_are_counted(start):
    local, watcher = start(1, cpu=1)
    calling, acting, _ = (local.client() for _ in range(3))
    assert watcher.overview().clients == 0
    calling.submit(abs, 1).result()
    acting.actor(Counter).add(1).result()
    assert watcher.overview().clients == watcher.status().clients == calling.overview().clients == 2
