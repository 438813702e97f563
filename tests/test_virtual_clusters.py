"""Virtual clusters and preemption, with real processes."""

import json
import os
import time

import pytest
from support import Counter, alive, echo, wait_for, where

import ebbtide

FOUR = '[[manager]]\nname = "local"\ncpu = 1\nmin_nodes = 4\n'


def members(client, name):
    return {n.id for n in client.nodes() if n.virtual_cluster == name and n.state == "ready"}


def settled(client, name, count):
    return wait_for(lambda: len(found := members(client, name)) == count and [found])[0]


def nested_places(_):
    with ebbtide.Client() as client:
        children = client.options(placement="spread").map(where, range(4))
        return {where(), *children, client.actor(Counter).node().result()}


def test_all_work_stays_on_its_own_nodes(start):
    cluster, admin = start(4, cpu=1)
    admin.virtual_clusters.create("a", {"local": (2, 2)})
    inside, outside = settled(admin, "a", 2), settled(admin, None, 2)
    client = cluster.client(virtual_cluster="a")
    assert {node.id for node in client.nodes()} == inside
    for owner, nodes in ((client, inside), (admin, outside)):
        assert set().union(*owner.map(nested_places, range(4))) == nodes
        with owner.group([{"cpu": 1}] * 2) as group:
            assert group.wait() and set(group.nodes) == nodes
        owner.options(name="same").actor(Counter)
        assert owner.get_actor("same").node().result() in nodes
    with pytest.raises(ebbtide.Unschedulable, match="in virtual cluster a"):
        client.options(node=min(outside)).submit(where).result()
    with pytest.raises(ebbtide.Unschedulable, match="the most that the limits allow is 2"):
        client.group([{"cpu": 1}] * 3).wait()
    with pytest.raises(ebbtide.AuthError, match="nested work stays in virtual cluster a"):
        client.submit(ebbtide.Client, virtual_cluster="b").result()
    with pytest.raises(ebbtide.AuthError, match="is in the default cluster"):
        client.options(group=admin.group([{"cpu": 1}])).submit(where).result()


def test_a_node_is_cleaned_before_it_serves_another(start, gate):
    cluster, admin = start(2, cpu=1)
    admin.virtual_clusters.create("a", {"local": 2})
    nodes, client = settled(admin, "a", 2), cluster.client(virtual_cluster="a")
    counters = [client.options(movable=True).actor(Counter, 5) for _ in range(2)]
    assert {counter.node().result() for counter in counters} == nodes
    futures = [client.options(retries=0).submit(gate.hold, n) for n in range(6)]
    starts = gate.wait_for(2)
    admin.virtual_clusters.update("a", {"local": 1})
    [leaving] = wait_for(lambda: [n.id for n in admin.nodes() if n.state == "draining"])
    assert "the limit of a is 1" in admin.why(leaving)
    outsider = admin.submit(where)
    assert "on the way" in admin.why(outsider)
    gate.open()
    assert outsider.result() == leaving and [f.result() for f in futures] == list(range(6))
    assert not any(alive(pid) for _, node, pid in starts if node == leaving)
    assert [node for _, node, _ in gate.starts].count(leaving) == 1
    assert [counter.add(1).result() for counter in counters] == [6, 6]


def test_orders_that_cannot_be_met_say_why(start):
    cluster, admin = start(3, cpu=1)
    clusters = admin.virtual_clusters
    made = clusters.create("a", {"local": (2, 3)})
    for order, cause in (
        (lambda: clusters.create("b", {"local": (2, 2)}), "so the most is 1"),
        (lambda: clusters.create("a", {"local": 0}), "exists"),
        (lambda: clusters.create("b", {"locl": 1}), "did you mean 'local'"),
        (lambda: clusters.create("b", {"local": (2, 1)}), "from 0 to its limit"),
        (lambda: clusters.create("b c", {"local": 1}), "letters, digits"),
        (lambda: clusters.update("a", {"local": 1}, made.revision + 1), "stale"),
        (lambda: cluster.client(virtual_cluster="aa"), "did you mean 'a'"),
        (lambda: cluster.scale(1), "guaranteed 2"),
    ):
        with pytest.raises(ebbtide.Refused, match=cause):
            order()
    assert clusters.update("a", {"local": 1}, made.revision).revision == made.revision + 1
    assert [found.name for found in clusters.list()] == ["a"]


def test_removal_is_refused_while_in_use_unless_forced(start, gate):
    cluster, admin = start(2, cpu=1)
    admin.virtual_clusters.create("a", {"local": 1})
    client = cluster.client(virtual_cluster="a")
    client.submit(echo, 1).result()
    admin.virtual_clusters.remove("a")
    admin.virtual_clusters.create("a", {"local": 1})
    counter, future = client.actor(Counter), client.submit(gate.hold)
    gate.wait_for(1)
    with pytest.raises(ebbtide.Refused, match="in use"):
        admin.virtual_clusters.remove("a")
    admin.virtual_clusters.remove("a", force=True)
    for ended in (future, counter.add(1)):
        assert "virtual cluster a has been removed" in str(ended.exception())
    settled(admin, None, 2)


def test_commands_confined_tokens_and_a_restart(standing, gate):
    head = standing.head(FOUR)
    made = standing.run("cluster", "create", "risk", "--nodes", "local=2:3", "--lend", "--json")
    assert json.loads(made.stdout)["nodes"] == {"local": [2, 3]}
    standing.run("cluster", "create", "other", "--nodes", "local=1")
    token = standing.create_token("alice", "user", "--cluster", "risk", "--weight", "2")
    with standing.client() as admin, standing.client(token) as alice:
        nodes = settled(admin, "risk", 2)
        future = alice.options(retries=0).submit(gate.hold)
        assert gate.wait_for(1)[0][1] in nodes
        with pytest.raises(ebbtide.AuthError, match="confined to virtual cluster risk"):
            standing.client(token, virtual_cluster="other")
        with pytest.raises(ebbtide.AuthError, match="admin"):
            alice.virtual_clusters.update("risk", {"local": 3})
        head.kill()
        head.wait()
        standing.head()
        gate.open()
        future.result()
        assert settled(admin, "risk", 2) == nodes and alice.submit(where).result() in nodes
    stale = standing.run("cluster", "update", "risk", "--nodes", "local=1", "--revision", "7")
    assert stale.returncode == 1 and "stale" in stale.stderr
    assert "local 2 to 3" in standing.run("cluster", "list").stdout
    assert standing.run("cluster", "remove", "other").returncode == 0
    assert "other" not in standing.run("status").stdout


def note_the_notice(gate):
    gate.note("began")
    while ebbtide.context().attempt == 1:
        if ebbtide.context().draining and "warned" not in gate.names:
            gate.note("warned")
        time.sleep(0.005)
    return ebbtide.context().draining


def test_preempted_work_sees_its_notice_and_runs_again(start, gate):
    _, client = start(1, cpu=1, preemption_notice=0.5)
    victim = client.options(preemptible=True, retries=1).submit(note_the_notice, gate)
    gate.wait_for(1)
    assert client.options(priority=1).submit(os.getpid).result()
    assert victim.result() is False and gate.names == ["began", "began", "warned"]


def test_a_confined_token_learns_nothing_of_other_clusters_by_name(standing):
    standing.head(FOUR)
    for name in ("risk", "other"):
        standing.run("cluster", "create", name, "--nodes", "local=1")
    token = standing.create_token("alice", "user", "--cluster", "risk")
    with standing.client(virtual_cluster="risk") as admin, standing.client(token) as alice:
        [own] = settled(admin, "risk", 1)
        [theirs] = wait_for(lambda: admin.virtual_clusters.get("other").members)
        assert alice.virtual_clusters.get("risk").members == [own] and own in alice.why(own)
        wait_for(lambda: "which is guaranteed 1" in alice.why(own))
        assert "risk is not short" in standing.run("why", "risk", token=token).stdout
        assert [node.version for node in alice.nodes()] == [ebbtide.__version__]
        with standing.client() as outside:
            job = outside.jobs.submit(["true"], folder=None)
        for ask, name in (
            (alice.virtual_clusters.get, "other"),
            (alice.why, theirs),
            (alice.jobs.get, job),
        ):
            with pytest.raises(ebbtide.AuthError, match="confined to virtual cluster risk"):
                ask(name)
