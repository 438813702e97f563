"""The client as a `concurrent.futures.Executor`."""

import asyncio
import concurrent.futures as cf
import functools
import gc
import operator
import os
import subprocess
import sys
import threading

import pytest
from support import alive, all_free, echo, run_script, wait_for

import ebbtide


def test_the_public_names():
    assert all(getattr(ebbtide, name) for name in ebbtide.__all__)
    heavy = "{'asyncio', 'cloudpickle', 'msgspec'}"
    code = f"import sys, ebbtide; sys.exit(len({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_it_is_an_executor_with_real_futures(client):
    future = client.submit(lambda fn, self=0: fn + self, 1, self=2)
    assert isinstance(client, cf.Executor) and isinstance(future, cf.Future)
    assert future.result() == 3
    assert (future.done(), future.running(), future.cancel()) == (True, False, False)
    assert "returned int" in repr(future)


def test_wait_and_as_completed(client, gate):
    slow, quick = client.submit(gate.hold, "slow"), client.submit(echo, "quick")
    assert cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED).done == {quick}
    failing = client.submit(operator.truediv, 1, 0)
    assert cf.wait([slow, failing], return_when=cf.FIRST_EXCEPTION).not_done == {slow}
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    in_order = cf.as_completed([slow, quick])
    assert next(in_order) is quick
    gate.open()
    assert next(in_order) is slow


def test_await(client):
    async def main():
        loop = asyncio.get_running_loop()
        return await client.submit(echo, 1), await loop.run_in_executor(client, echo, 2)

    assert asyncio.run(main()) == (1, 2)


def test_a_callback_may_block_on_another_call_or_raise(client, gate):
    seen = []
    future = client.submit(gate.hold, 1)
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda done: seen.append(client.submit(echo, done).result()))
    gate.open()
    assert wait_for(lambda: seen) == [1]
    future.add_done_callback(seen.append)
    assert seen == [1, future]


def test_many_threads(client):
    def work(base):
        futures = [client.submit(operator.add, base, n) for n in range(500)]
        return [future.result() for future in futures] == list(range(base, base + 500))

    with cf.ThreadPoolExecutor(16) as threads:
        assert all(threads.map(work, range(32)))


def test_futures_as_arguments(client):
    one, foreign = client.submit(echo, 1), cf.Future()
    total = client.submit(
        lambda a, rest, *, c: a + sum(rest["b"]) + c, one, {"b": [one]}, c=foreign
    )
    assert "waiting for" in client.why(total)
    foreign.set_result(10)
    assert total.result() == 12


def test_a_failure_or_cancellation_runs_down_a_long_chain(client):
    for end, expected in (
        (lambda f: f.set_exception(KeyError()), KeyError),
        (cf.Future.cancel, cf.CancelledError),
    ):
        first = last = cf.Future()
        for _ in range(3000):
            last = client.submit(echo, last)
        end(first)
        with pytest.raises(expected):
            last.result()


def test_values_are_fixed_at_the_call(client, gate):
    blockers = [client.submit(gate.hold) for _ in range(2)]
    small, large = [1], bytearray(1_000_000)
    futures = [client.submit(sum, small), client.submit(sum, large)]
    mapped = client.map(sum, [small, large])
    small[0] = large[0] = 9
    gate.open()
    assert [f.result() for f in futures] == list(mapped) == [1, 0]
    cf.wait(blockers)


def test_no_call_sees_what_another_did_to_a_closure_or_object(client):
    seen, count = [], 0

    def append():
        seen.append(1)
        return len(seen)

    def bump():
        nonlocal count
        count += 1
        return count

    for fn in (append, bump, [1].pop, functools.partial(list.pop, [1])):
        assert [client.submit(fn).result() for _ in range(4)] == [1] * 4


def test_s2_cancelling_what_has_not_started(start, gate):
    cluster, client = start(0, cpu=1)
    cancelled = [client.submit(gate.note, "cancelled") for _ in range(100)]
    assert all(future.cancel() for future in cancelled)
    a = client.submit(gate.hold, "a")
    b = client.submit(gate.note, a)
    assert b.cancel() and b.cancel() and client.cancel(b)
    assert not cf.wait([*cancelled, b], timeout=0).not_done
    cluster.scale(1)
    gate.open()
    assert a.result() == "a"
    assert client.submit(gate.note, "last").result() == "last"
    assert gate.names == ["a", "last"]


def test_cancelling_a_running_call_kills_it(client, gate):
    future = client.submit(gate.hold)
    [(_, _, pid)] = gate.wait_for(1)
    assert future.running() and not future.cancel()
    assert client.cancel(future) and future.cancelled()
    wait_for(lambda: not alive(pid) and all_free(client))
    assert len(gate.starts) == 1


def test_a_call_that_cancel_said_was_cancelled_never_runs(client, gate):
    futures, cancelled = [], set()
    for n in range(2000):
        futures.append(client.submit(gate.note, n))
        if n % 2 and futures[n - 1].cancel():
            cancelled.add(str(n - 1))
    cf.wait(futures)
    assert set(gate.names) == {str(n) for n in range(2000)} - cancelled


def test_a_timeout_counts_running_time_only_and_is_not_retried(client, gate):
    whole_node = client.options(cpu=2, timeout=0.5)
    stuck = [whole_node.submit(gate.hold, n) for n in range(2)]
    behind = whole_node.submit(echo, "ran")
    assert behind.result() == "ran"
    for future in stuck:
        with pytest.raises(ebbtide.TaskTimeout, match=r"timeout of 0\.5 s"):
            future.result()
    assert gate.names == ["0", "1"]


def test_quick_calls_do_not_wait_behind_a_slow_one(client, gate):
    list(client.map(echo, range(100)))
    cf.wait([client.submit(echo, n) for n in range(2000)])
    futures = [client.submit(gate.hold if n == 50 else echo, n) for n in range(1000)]
    assert [f.result(20) for f in futures if f is not futures[50]] == [*range(50), *range(51, 1000)]


def test_shutdown_waits_and_then_refuses(shared_cluster, gate):
    client = shared_cluster.client()
    futures = [client.submit(gate.hold, n) for n in range(6)]
    gate.wait_for(2)
    client.shutdown(wait=False, cancel_futures=True)
    wait_for(futures[-1].cancelled)
    with pytest.raises(RuntimeError, match="after shutdown"):
        client.submit(echo, 1)
    gate.open()
    client.shutdown()
    assert [f.cancelled() for f in futures] == [False] * 2 + [True] * 4
    assert [f.result(0) for f in futures[:2]] == [0, 1]


def test_a_dropped_client_finishes_its_calls_and_then_ends_its_cluster(gate):
    threads = set(threading.enumerate())
    future = ebbtide.Client().options(retries=0).submit(gate.hold, 1)
    gc.collect()
    [(_, _, pid)] = gate.wait_for(1)
    gate.open()
    assert future.result() == 1
    wait_for(lambda: not alive(pid) and set(threading.enumerate()) <= threads)


def test_prints_arrive_before_the_result(client, capsys):
    def talk():
        print("héllo", end="")
        print("oops", file=sys.stderr)

    client.submit(talk).result()
    assert capsys.readouterr() == ("héllo", "oops\n")


def test_output_of_subprocesses_arrives(client, capsys):
    client.submit(os.system, "echo from a shell").result()
    assert wait_for(lambda: capsys.readouterr().out) == "from a shell\n"


def test_context_and_thread_limits(client):
    def look():
        import numpy  # noqa: F401
        import threadpoolctl

        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        here = ebbtide.context()
        return here.resources, here.attempt, here.draining, os.environ["OMP_NUM_THREADS"], pools

    *seen, pools = client.options(cpu=0.5, memory="1MiB").submit(look).result()
    assert seen == [{"cpu": 0.5, "memory": 2**20}, 1, False, "1"] and pools <= {1}
    assert client.options(cpu=2).submit(look).result()[3] == "2"
    assert client.submit(os.getenv, "EBBTIDE_TOKEN").result() is None
    with pytest.raises(ebbtide.EbbtideError, match="inside a task"):
        ebbtide.context()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 1}, "did you mean 'cpu'"),
        ({"cpu": -1}, "cpu must be a finite number"),
        ({"cpu": float("nan")}, "cpu must be a finite number"),
        ({"cpu": "2"}, "cpu must be a number"),
        ({"cpu": 1e15}, "cpu must be below"),
        ({"memory": "lots"}, "memory must be a size"),
        ({"resources": {"CPU": 1}}, "pass cpu="),
        ({"labels": {"zone": 1}}, "strings to strings"),
        ({"placement": "packed"}, "placement must be one of"),
        ({"retries": 1.5}, "whole number"),
        ({"timeout": 0}, "above zero"),
        ({"node": 3}, "a node's id"),
    ],
)
def test_a_bad_option_fails_where_it_is_passed(client, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        client.options(**options)


def test_a_spawned_process_sends_the_functions_and_classes_of_its_script(tmp_path):
    source = """
        import multiprocessing, ebbtide

        class Box:
            pass

        def wrap(value):
            return Box(), value

        def main():
            with ebbtide.Client() as client:
                print([type(n) is Box for n in client.submit(wrap, Box()).result()])

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=main).start()
        """
    assert run_script(tmp_path, source) == "[True, True]\n"
