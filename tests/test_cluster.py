"""Placement, growing and shrinking, with real processes."""

import concurrent.futures as cf
import os
import signal

import pytest
from support import alive, all_free, echo, wait_for, where

import ebbtide


def test_it_returns_when_its_nodes_have_joined(start):
    _, client = start(3, cpu=1.5, memory="1GiB", resources={"disk": 2}, labels={"zone": "a"})
    nodes = client.nodes()
    assert [node.state for node in nodes] == ["ready"] * 3
    for node in nodes:
        assert node.total == node.free == {"cpu": 1.5, "memory": 2**30, "disk": 2}
        assert (node.type, node.manager, node.labels) == ("local", "local", {"zone": "a"})
        assert alive(node.pid)


def test_it_grows_from_zero_and_returns_to_zero(start, gate):
    _, client = start(max_nodes=3, cpu=2, idle_timeout=0.1)
    assert client.nodes() == []
    futures = [client.submit(gate.hold, n) for n in range(3)]
    gate.wait_for(3)
    pids = [node.pid for node in client.nodes()]
    assert len(pids) == 2
    gate.open()
    cf.wait(futures)
    wait_for(lambda: not client.status().nodes)
    assert not any(map(alive, pids))


def test_shrinking_busy_nodes_reruns_nothing(start, gate):
    cluster, client = start(4, cpu=1)
    futures = [client.options(retries=0).submit(gate.hold, n) for n in range(12)]
    gate.wait_for(4)
    cluster.scale(2)
    [leaving, _] = wait_for(lambda: [n for n in client.nodes() if n.state == "draining"])
    assert "1 still running" in client.why(leaving)
    gate.open()
    assert [future.result() for future in futures] == list(range(12))
    wait_for(lambda: len(client.status().nodes) == 2)
    assert len(gate.starts) == 12


def test_resizing_under_a_flood_runs_each_call_once(start, gate):
    cluster, client = start(3, cpu=1)
    for size in (1, 3, 0, 2):
        futures = [client.options(retries=0).submit(gate.note, f"{size}-{n}") for n in range(2000)]
        mapped = client.map(gate.note, [f"{size}-map-{n}" for n in range(2000)])
        futures[100].result()
        cluster.scale(size)
        wait_for(lambda size=size: len(client.nodes()) == size)
        cluster.scale(max(1, size))
        assert len([future.result() for future in futures] + list(mapped)) == 4000
    assert len(gate.starts) == len(set(gate.names)) == 16_000


def test_s15_idle_nodes_go_first(start, gate):
    cluster, client = start(4, cpu=1)
    oldest, *_, newest = (node.id for node in client.nodes())
    futures = [client.options(node=node).submit(gate.hold) for node in (oldest, newest)]
    gate.wait_for(2)
    cluster.scale(2)
    wait_for(lambda: len(client.status().nodes) == 2)
    assert {(n.id, n.state) for n in client.nodes()} == {(oldest, "ready"), (newest, "ready")}
    gate.open()
    cf.wait(futures)


def test_a_drain_reports_what_it_did_and_tasks_can_see_it(start, gate):
    def until_draining():
        gate.note()
        return wait_for(lambda: ebbtide.context().draining)

    _, client = start(1, cpu=1)
    future = client.submit(until_draining)
    [(_, node, _)] = gate.wait_for(1)
    report = client.drain(node).result()
    assert (report.node, report.finished, report.interrupted) == (node, 1, 0)
    assert future.result() is True
    assert client.submit(where).result() != node
    with pytest.raises(ebbtide.EbbtideError, match="no node 'nonesuch'"):
        client.drain("nonesuch").result()


def test_a_deadline_costs_no_retry_and_never_reruns_what_allows_none(start, gate):
    _, client = start(1, cpu=2)
    once = client.options(retries=0).submit(gate.hold, "once")
    again = client.options(retries=1).submit(gate.hold, "again")
    for starts, cut_off in ((2, 2), (3, 1), (4, 1)):
        node = gate.wait_for(starts)[-1][1]
        assert client.drain(node, deadline=0).result().interrupted == cut_off
    gate.open()
    assert again.result() == "again"
    with pytest.raises(ebbtide.WorkerLost, match="deadline of its drain"):
        once.result()


def test_sigterm_starts_a_drain(start, gate):
    _, client = start(1, cpu=1)
    future = client.options(retries=0).submit(gate.hold, 1)
    gate.wait_for(1)
    [node] = client.nodes()
    os.kill(node.pid, signal.SIGTERM)
    wait_for(lambda: client.nodes()[0].state == "draining")
    gate.open()
    assert future.result() == 1
    wait_for(lambda: not alive(node.pid))


def test_pack_and_spread(start, gate):
    _, client = start(3, cpu=4)
    for count, placement in ((3, "pack"), (6, "spread")):
        for _ in range(3):
            client.options(placement=placement).submit(gate.hold, placement)
        gate.wait_for(count)
    used = {
        how: {node for name, node, _ in gate.starts if name == how} for how in ("pack", "spread")
    }
    assert (len(used["pack"]), len(used["spread"])) == (1, 3)


def test_s7_fractions_add_up(start, gate):
    _, client = start(1, cpu=4)
    views = [client.options(cpu=cpu) for cpu in (0.1, 0.3, 0.7)]
    futures = [views[n % 3].submit(lambda n: 1 / (n % 5), n) for n in range(3000)]
    for future in futures[::7]:
        future.cancel()
    cf.wait(futures)
    assert client.options(cpu=4).submit(echo, 1).result() == 1
    wait_for(lambda: client.nodes()[0].free["cpu"] == 4)
    for _ in range(12):
        client.options(cpu=1 / 3).submit(gate.hold)
    gate.wait_for(12)
    tiny = client.options(cpu=0.0000001).submit(echo, 1)
    assert "the most free" in client.why(tiny)


def test_s8_work_that_can_never_fit(start):
    _, client = start(min_nodes=2, max_nodes=4, cpu=4)
    for options, message in [
        ({"cpu": 8}, "nothing can fit 8 CPU: the most on offer is 4 CPU"),
        ({"gpu": 1}, "1 GPU: the most on offer is 0 GPU"),
        ({"labels": {"zone": "b"}}, "the label zone=b is not on"),
        ({"node": "nonesuch"}, "there is no node nonesuch"),
    ] * 2:
        with pytest.raises(ebbtide.Unschedulable, match=message):
            client.options(**options).submit(echo, 1).result()
    assert len(client.status().nodes) == 2


def test_waiting_has_a_reason(start, gate):
    _, client = start(1, cpu=1)
    running, queued = client.submit(gate.hold), client.submit(echo, 1)
    [(_, node, _)] = gate.wait_for(1)
    assert node in client.why(running)
    reason = (
        f"waiting for 1 CPU: the most free on {node} is 0 CPU; type local is at its maximum of 1"
    )
    assert client.why(queued) == reason
    assert [(work.count, work.reason) for work in client.status().waiting] == [(1, reason)]
    gate.open()
    queued.result()
    assert client.why(queued) == "it has finished"
    wait_for(lambda: all_free(client))
    assert "kept because the minimum is 1" in client.why(node)


@pytest.mark.parametrize(
    "options",
    [
        {"nodes": -1},
        {"nodes": 2, "max_nodes": 3},
        {"min_nodes": 3, "max_nodes": 2},
        {"memory": "x"},
        {"cpu": "1"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError)):
        ebbtide.LocalCluster(**options)
