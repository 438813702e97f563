"""Placement groups and GPUs."""

import os
import sys
import types

import pytest
from support import Counter, alive, all_free, echo, start_script, wait_for, where

import ebbtide
from ebbtide.hardware import gpus

ONE = {"cpu": 1}


@pytest.mark.parametrize(
    ("strategy", "count", "nodes"),
    [
        ("pack", 2, 1),
        ("pack", 3, 2),
        ("strict_pack", 2, 1),
        ("spread", 4, 3),
        ("strict_spread", 3, 3),
    ],
)
def test_strategies(start, strategy, count, nodes):
    _, client = start(3, cpu=2)
    with client.group([ONE] * count, strategy) as group:
        assert group.wait(20) and len(set(group.nodes)) == nodes
        assert sum(node.free["cpu"] for node in client.nodes()) == 6 - count
        ran = [client.options(group=group, bundle=n).submit(where) for n in range(count)]
        placed = group.nodes
    assert [future.result(0) for future in ran] == placed
    wait_for(lambda: all_free(client))


def test_work_in_a_group_is_bounded_by_it(client, gate):
    group = client.group([{"cpu": 0.5}, {"cpu": 0.5}])
    inside = client.options(group=group, cpu=0.5)
    futures = [inside.submit(gate.hold) for _ in range(3)]
    gate.wait_for(2)
    assert "the most free on 2 bundles is 0 CPU" in client.why(futures[2])
    with pytest.raises(ebbtide.Unschedulable, match=r"the most on offer is 0\.5 CPU"):
        inside.options(cpu=1).submit(echo, 1).result()
    actor = client.options(group=group, bundle=1, restarts=1).actor(Counter)
    pid = actor.pid().result()
    group.remove()
    for future in futures:
        with pytest.raises(ebbtide.Unschedulable, match="has been removed"):
            future.result()
    wait_for(lambda: not alive(pid) and all_free(client))
    assert isinstance(actor.add(1).exception(), ebbtide.ActorLost)


def test_a_group_is_reserved_all_or_none(client):
    first = client.group([ONE])
    assert first.wait(20)
    second = client.group([ONE, ONE])
    assert not second.wait(0.05) and second.nodes == [None, None]
    assert "no room for all of them at once" in client.why(second)
    assert client.nodes()[0].free["cpu"] == 1
    first.remove()
    assert second.wait(20)


def test_s8_groups_that_the_limits_can_never_allow(start):
    _, client = start(min_nodes=1, max_nodes=2, cpu=4)
    for bundles, strategy, message in [
        ([{"cpu": 6}], "pack", "nothing can fit 6 CPU: the most on offer is 4 CPU"),
        ([{"cpu": 3}] * 2, "strict_pack", r"the limits allow is 2 x \[4 CPU"),
        ([ONE] * 3, "strict_spread", "strict_spread"),
        ([ONE] * 9, "spread", r"9 x \[1 CPU\]"),
    ]:
        with pytest.raises(ebbtide.Unschedulable, match=message):
            client.group(bundles, strategy).wait(20)
    assert len(client.status().nodes) == 1


def test_a_lost_bundle_is_placed_again_while_the_rest_stay(start):
    _, client = start(2, cpu=1)
    group = client.group([ONE, ONE])
    counter = client.options(group=group, bundle=0).actor(Counter)
    assert counter.add(1).result() == 1 and group.wait(20)
    kept, lost = group.nodes
    os.kill(next(node.pid for node in client.nodes() if node.id == lost), 9)
    wait_for(lambda: group.nodes[1] not in (lost, None))
    assert group.nodes[0] == kept and counter.add(1).result() == 2


def test_resize(start, gate):
    _, client = start(1, cpu=4)
    group = client.group([ONE])
    counter = client.options(group=group, bundle=0, cpu=1).actor(Counter)
    counter.add(1).result()
    group.resize([{"cpu": 3}, ONE])
    assert group.wait(20) and client.nodes()[0].free["cpu"] == 0
    running = client.options(group=group, bundle=0, cpu=2, retries=0).submit(gate.hold, "kept")
    gate.wait_for(1)

    group.resize([{"cpu": 3}, ONE, ONE])
    with pytest.raises(ebbtide.Unschedulable, match="keeps its size"):
        group.wait(20)
    assert group.wait(0) and group.bundles == [{"cpu": 3}, ONE]
    with pytest.raises(ValueError, match="the actors in bundle 0 need more"):
        group.resize([{"cpu": 0.5}])

    group.resize([ONE])
    assert not group.wait(0.05) and "shrinking" in client.why(group)
    gate.open()
    assert group.wait(20) and running.result() == "kept" and counter.add(1).result() == 2
    wait_for(lambda: client.nodes()[0].free["cpu"] == 3)


def test_a_resize_can_use_what_it_gives_up(client):
    group = client.group([{"cpu": 2}])
    for bundles in ([ONE, ONE], [{"cpu": 0.5}, {"cpu": 1.5}], [{"cpu": 2}]):
        assert client.options(group=group, cpu=0.5).submit(echo, 1).result() == 1
        group.resize(bundles)
        assert group.wait(20) and group.bundles == bundles
    group.remove()


def test_a_drain_moves_bundles_with_their_movable_actors(start):
    _, client = start(2, cpu=2)
    group = client.group([ONE, ONE], "strict_pack")
    counter = client.options(group=group, bundle=1, movable=True, cpu=1).actor(Counter, 1)
    origin = counter.node().result()
    assert client.drain(origin).result().moved == 1
    assert group.wait(20) and group.nodes == [counter.node().result()] * 2 != [origin] * 2

    anchor = client.options(group=group, bundle=0).actor(Counter)
    held = anchor.node().result()
    drained = client.drain(held)
    assert client.options(group=group, bundle=0).submit(where).result() == held
    client.kill(anchor)
    drained.result()
    assert counter.add(1).result() == 2


def test_s12_groups_end_with_their_owner_unless_detached(start, tmp_path):
    cluster, client = start(1, cpu=4, resources={"disk": 1})
    source = """
        import sys, ebbtide
        client = ebbtide.Client(sys.argv[1], token=sys.argv[2])
        groups = [client.group([{"cpu": 2}]) for _ in range(5)]
        client.options(detached=True).group([{"disk": 1}]).wait()
        inside = client.options(group=groups[0], cpu=2)
        actors = [inside.actor(dict), inside.actor(dict)]
        print(groups[1].wait(), actors[0].get(1).result())
        input()
    """
    script = start_script(tmp_path, source, cluster.address, cluster.token)
    assert script.stdout.readline() == "True None\n"
    assert sum(line.count for line in client.status().waiting) == 4
    script.kill()
    script.communicate()
    wait_for(lambda: client.nodes()[0].free["cpu"] == 4)
    status = client.status()
    assert (len(status.groups), status.actors, status.waiting) == (1, [], [])


def test_a_group_can_be_passed_to_a_task(client):
    def inside(group):
        return group.wait(20), ebbtide.Client().options(group=group, bundle=0).submit(
            where
        ).result()

    group = client.group([ONE])
    assert client.submit(inside, group).result() == (True, client.nodes()[0].id)


@pytest.mark.parametrize(
    "arguments",
    [([],), (ONE,), ([{}],), ([{"CPU": 1}],), ([{"cpu": -1}],), ([ONE], "tight"), ([ONE] * 5000,)],
)
def test_bad_groups(client, arguments):
    with pytest.raises((TypeError, ValueError)):
        client.group(*arguments)


def visible(_=None):
    return os.environ["CUDA_VISIBLE_DEVICES"], ebbtide.context().gpu_ids


def test_gpus_are_counted_per_card(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3")
    _, client = start(1, cpu=4, gpu=2)
    assert client.submit(visible).result() == ("", [])
    assert client.options(gpu=2).submit(visible).result() == ("5,3", [5, 3])
    actors = [client.options(gpu=0.6).actor(Counter) for _ in range(2)]
    assert sorted(actor.run(visible).result()[0] for actor in actors) == ["3", "5"]
    third = client.options(gpu=0.6).submit(visible)
    assert "split over several cards" in client.why(third)
    freed = actors[0].run(visible).result()
    client.kill(actors[0])
    assert third.result() == freed
    with client.group([{"cpu": 1, "gpu": 1}]) as group:
        assert client.options(group=group, gpu=0.5).submit(visible).result() == freed
    with pytest.raises(ValueError, match="allows only 2"):
        ebbtide.LocalCluster(gpu=3)


@pytest.mark.parametrize(
    ("allowed", "found"),
    [(None, ["0", "1", "2"]), ("2,0", ["2", "0"]), ("1,-1,2", ["1"]), ("", [])],
)
def test_detection_against_a_fake_nvml(monkeypatch, allowed, found):
    nvml = types.SimpleNamespace(nvmlInit=bool, nvmlShutdown=bool, nvmlDeviceGetCount=lambda: 3)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(gpus, "_DRIVER_FILES", [os.devnull])
    monkeypatch.delenv(gpus.VISIBLE, raising=False)
    if allowed is not None:
        monkeypatch.setenv(gpus.VISIBLE, allowed)
    assert gpus.detect() == found
