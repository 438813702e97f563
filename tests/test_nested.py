"""Tasks and actors that make calls of their own."""

import asyncio
import concurrent.futures as cf
import os

import pytest
from support import Counter, alive, all_free, echo, wait_for, where

import ebbtide
from ebbtide.model.shape import MAX_DEPTH


async def awaited(future):
    return await future


WAITS = {
    "result": lambda client: client.submit(echo, 1).result(),
    "wait": lambda client: cf.wait([client.submit(echo, 1)]).done.pop().result(),
    "as_completed": lambda client: next(cf.as_completed([client.submit(echo, 1)])).result(),
    "await": lambda client: asyncio.run(awaited(client.submit(echo, 1))),
    "map": lambda client: sum(client.map(echo, [1, 0, 0])),
    "dependency": lambda client: client.submit(echo, client.submit(echo, 1)).result(),
    "memory": lambda client: client.options(memory="1MiB").submit(echo, 1).result(),
    "actor": lambda client: client.options(cpu=1).actor(Counter).add(1).result(),
}


@pytest.mark.parametrize("how", WAITS)
def test_s10_every_kind_of_wait_lends(client, how):
    parent = client.options(cpu=2)
    assert parent.submit(lambda: WAITS[how](ebbtide.Client())).result(20) == 1


def test_s10_inside_a_group(start):
    _, client = start(1, cpu=1)
    with client.group([{"cpu": 1}]) as group:
        inside = client.options(group=group)
        assert inside.submit(WAITS["result"], client).result(20) == 1
        assert inside.submit(WAITS["result"], inside).result(20) == 1
    wait_for(lambda: all_free(client))


def test_a_child_may_need_more_cpu_than_its_parent(client):
    assert client.submit(WAITS["result"], client.options(cpu=2)).result(20) == 1


def test_an_actor_that_holds_every_cpu_lends_too(client):
    assert client.options(cpu=2).actor(Counter).run(WAITS["result"], client).result(20) == 1


def fibonacci(n):
    if n < 2:
        return n, {os.getpid()}
    with ebbtide.Client() as client:
        (a, left), (b, right) = (
            f.result() for f in [client.submit(fibonacci, n - k) for k in (1, 2)]
        )
    return a + b, left | right | {os.getpid()}


def test_wide_and_deep_recursion_keeps_processes_near_depth_times_slots(client):
    results = list(client.map(fibonacci, [10] * 6))
    assert [value for value, _ in results] == [55] * 6
    assert len(set().union(*(pids for _, pids in results))) <= 2 * 2 * 10
    wait_for(lambda: all_free(client))


def test_endless_recursion_gets_a_clear_error(client):
    def down():
        return ebbtide.Client().submit(down).result()

    with pytest.raises(ebbtide.EbbtideError, match=f"nested more than {MAX_DEPTH} deep"):
        client.submit(down).result()


def test_a_child_that_only_its_ancestors_block_is_unschedulable(start):
    _, client = start(1, cpu=2, gpu=1)
    on_gpu = client.options(gpu=1)
    with pytest.raises(ebbtide.Unschedulable, match="lend only CPU"):
        on_gpu.submit(WAITS["result"], on_gpu).result(20)


def test_children_spread_over_the_cluster_and_grow_it(start, gate):
    _, client = start(max_nodes=3, cpu=1)
    parent = client.submit(lambda: list(ebbtide.Client().map(gate.hold, range(3))))
    assert len({node for _, node, _ in gate.wait_for(3)}) == 3
    gate.open()
    assert parent.result() == [0, 1, 2]


@pytest.mark.parametrize("how", ["result", "memory"])
def test_a_parent_on_the_last_node_finishes_during_a_drain(start, gate, how):
    cluster, client = start(1, cpu=1)
    parent = client.options(retries=0).submit(
        lambda: (gate.hold(), WAITS[how](ebbtide.Client()))[1]
    )
    gate.wait_for(1)
    cluster.scale(0)
    wait_for(lambda: client.nodes()[0].state == "draining")
    gate.open()
    assert parent.result(20) == 1
    wait_for(lambda: not client.status().nodes)


def test_a_task_ends_after_its_children_and_takes_them_with_it_if_it_fails(client, gate):
    client.submit(lambda: ebbtide.Client().submit(gate.note, "forgotten") and None).result()
    assert gate.names == ["forgotten"]

    def fail():
        ebbtide.Client().submit(gate.hold)
        gate.wait_for(2)
        raise KeyError

    assert isinstance(client.submit(fail).exception(), KeyError)
    parent = client.submit(lambda: ebbtide.Client().submit(gate.hold).result())
    gate.wait_for(3)
    client.cancel(parent)
    wait_for(lambda: not any(alive(pid) for _, _, pid in gate.starts[1:]) and all_free(client))


def test_what_escapes_in_a_result(client, capsys):
    assert client.submit(lambda: [ebbtide.Client().put({"a": 1})]).result() == [{"a": 1}]
    with pytest.raises(TypeError, match="cannot leave its client"):
        client.submit(lambda: ebbtide.Client().submit(where)).result()
    client.submit(lambda: ebbtide.Client().submit(print, "from below").result()).result()
    assert capsys.readouterr().out == "from below\n"


def test_a_parent_on_a_draining_node_gets_a_node_for_its_actor(start, gate):
    _, client = start(1, cpu=2)
    parent = client.submit(lambda: (gate.hold(), WAITS["actor"](ebbtide.Client()))[1])
    client.drain(gate.wait_for(1)[0][1])
    wait_for(lambda: client.nodes()[0].state == "draining")
    gate.open()
    assert parent.result(20) == 1


def test_a_group_that_only_its_waiting_creator_blocks_is_unschedulable(client):
    with pytest.raises(ebbtide.Unschedulable, match="a group cannot borrow"):
        client.options(cpu=2).submit(lambda: ebbtide.Client().group([{"cpu": 1}]).wait()).result(20)


def test_closing_one_client_leaves_the_calls_of_another(client, gate):
    def two():
        held = ebbtide.Client().submit(gate.hold, "held")
        with ebbtide.Client() as other:
            results = other.map(echo, range(3))
        other.shutdown(cancel_futures=True)
        gate.open()
        return held.result(), list(results)

    assert client.submit(two).result(20) == ("held", [0, 1, 2])


def test_a_coroutine_function_is_a_task_too(client):
    assert client.submit(asyncio.sleep, 0, "slept").result() == "slept"
    assert list(client.map(asyncio.sleep, [0, 0], "ab")) == ["a", "b"]
