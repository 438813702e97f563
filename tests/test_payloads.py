"""What crosses between processes: code, values and exceptions."""

import contextlib
import copyreg
import functools
import gc
import linecache
import os
import random
import socket
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import echo, run_script, wait_for

import ebbtide
from ebbtide.client import recent
from ebbtide.wire.huge_pages import HUGE_PAGE_BYTES
from ebbtide.wire.memory import MAX_REGIONS
from ebbtide.wire.regions import Region


def test_an_exception_arrives_as_itself_and_is_not_retried(client, gate):
    def fail():
        gate.note()
        raise KeyError("missing")

    error = client.submit(fail).exception()
    assert type(error) is KeyError and error.args == ("missing",)
    assert 'raise KeyError("missing")' in "".join(traceback.format_exception(error))
    assert isinstance(client.submit(exit, 3).exception(), SystemExit)
    assert len(gate.starts) == 1


def test_s1_outcomes_that_cannot_be_pickled(start):
    class NeedsKeywords(Exception):
        def __init__(self, *, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code

    class Rewords(Exception):
        def __init__(self, name):
            super().__init__(f"no {name}")

    def holding():
        error = ConnectionError(104, "gone")
        error.sock = socket.socket()
        raise error

    def needing():
        raise NeedsKeywords(code=7, reason="why")

    def rewording():
        raise Rewords("cheese")

    _, client = start(1, cpu=1)
    pid = client.submit(os.getpid).result()
    lock, held, needed, reworded = (
        client.submit(fn).exception() for fn in (threading.Lock, holding, needing, rewording)
    )
    assert isinstance(lock, TypeError) and "lock" in str(lock)
    assert type(held) is ConnectionError and str(held) == "[Errno 104] gone"
    assert type(needed) is NeedsKeywords and (str(needed), needed.code) == ("7: why", 7)
    assert type(reworded) is Rewords and str(reworded) == "no cheese"
    assert "in holding" in str(held.__cause__) and "in needing" in str(needed.__cause__)
    assert client.submit(os.getpid).result() == pid


def test_what_cannot_be_pickled_or_unpickled_fails_its_own_call(client):
    class Bomb:
        def __reduce__(self):
            return int, ("boom",)

    assert isinstance(client.submit(echo, threading.Lock()).exception(), TypeError)
    assert isinstance(client.submit(echo, Bomb()).exception(), ValueError)
    assert isinstance(client.submit(Bomb).exception(), ValueError)
    assert client.submit(echo, 1).result() == 1


def test_s3_big_payloads(start):
    cluster, client = start(2, cpu=1, heartbeat_timeout=3)
    nodes = {node.id for node in client.nodes()}
    size = 300_000_000
    short = client.map(echo, range(20_000), chunksize=1)
    sent = client.submit(lambda data: (len(data), data[-1]), b"\1" * size)
    received = client.submit(np.arange, size // 8)
    assert sent.result() == (size, 1)
    assert received.result()[[0, 12345, -1]].tolist() == [0, 12345, size // 8 - 1]
    assert sum(short) == sum(range(20_000))

    limited = cluster.client(max_payload=1_000_000)
    error = limited.submit(bytes, 1_000_000).exception()
    overhead = int(str(error).split()[3].replace(",", "")) - 1_000_000
    assert len(limited.submit(bytes, 1_000_000 - overhead).result()) == 1_000_000 - overhead
    with pytest.raises(ebbtide.PayloadTooLarge, match=r"1,000,001 bytes.*limit is 1,000,000"):
        limited.submit(bytes, 1_000_001 - overhead).result()
    with pytest.raises(ebbtide.PayloadTooLarge, match="arguments"):
        limited.submit(len, bytes(1_000_000)).result()
    assert {node.id for node in client.nodes()} == nodes


@pytest.mark.parametrize("count", [10, 5000, 1_000_000])
def test_arrays_can_be_changed_on_both_sides_without_effect_on_others(client, count):
    def bump(array):
        array += 1
        return array

    zeros = client.submit(np.zeros, count)
    for result in [client.submit(bump, zeros) for _ in range(4)]:
        assert bump(result.result()).sum() == 2 * count
    assert client.submit(bump, np.asfortranarray(np.ones((count, 2)))).result().sum() == 4 * count


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="looks at /proc")
def test_a_large_argument_is_freed_with_its_call(client):
    def regions():
        node = psutil.Process(client.nodes()[0].pid)
        folders = [f"/proc/{process.pid}/fd" for process in (node, *node.children(True))]
        paths = (os.path.realpath(f"{f}/{fd}") for f in folders for fd in os.listdir(f))
        return sum("memfd:ebbtide" in path for path in paths)

    assert client.submit(len, bytes(5_000_000)).result() == 5_000_000
    value = client.submit(bytes, 5_000_000)
    assert client.submit(len, value).result() == 5_000_000
    assert regions()
    del value
    wait_for(lambda: not regions())


def test_s4_a_changed_global_is_never_served_stale(tmp_path):
    run_script(
        tmp_path,
        """
        import ebbtide

        cluster = ebbtide.LocalCluster(2, cpu=1)
        client = cluster.client().options(placement="spread")
        CELL = "def read(): return helper()"

        def everywhere(*args):
            pinned = [client.options(node=node.id) for node in client.nodes()]
            [value] = {view.submit(*args).result() for view in pinned * 2}
            return value

        def helper(): return SETTING
        exec(CELL)
        assert isinstance(client.submit(read).exception(), NameError)
        for SETTING in (1, 2):
            exec(CELL)
            assert everywhere(read) == SETTING
        SETTING = 3
        assert everywhere(read) == 3

        TABLE = {"k": [1]}
        def helper(): return TABLE["k"][0] + Config.size
        class Config:
            size = 10
        def other(): return Config.size
        assert everywhere(read) == 11
        TABLE["k"][0] = 2
        assert everywhere(read) == 12
        Config.size = 20
        assert everywhere(other) == 20 and everywhere(getattr, Config(), "size") == 20
        Config.size = 10
        assert everywhere(read) == 12 and everywhere(getattr, Config(), "size") == 10
        """,
    )


def test_a_script_with_no_guard_its_classes_and_the_modules_beside_it(tmp_path):
    (tmp_path / "beside.py").write_text("def triple(x): return 3 * x")
    (tmp_path / "later").mkdir()
    (tmp_path / "later/added.py").write_text("def one(): return 1")
    out = run_script(
        tmp_path,
        """
        import dataclasses, enum, functools, os, sys, typing
        import beside, ebbtide

        print("top level")
        SCALE = 1

        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return self.x * SCALE

        class Colour(enum.Enum):
            RED = 1

        class Pair(typing.NamedTuple):
            left: Point
            right: Colour

        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

        client = ebbtide.Client()
        assert client.submit(beside.triple, 2).result() == 6
        assert client.submit(fib, 50).result() == client.submit(lambda: fib(50)).result()
        pair = client.submit(lambda p: Pair(Point(p.x + 1), Colour.RED), Point(1)).result()
        assert type(pair) is Pair and pair == (Point(2), Colour.RED)
        SCALE = 5
        assert pair.left.scaled() == client.submit(pair.left.scaled).result() == 10

        sys.path.append(os.path.join(os.path.dirname(__file__), "later"))
        import added
        assert client.submit(added.one).result() == 1
        """,
    )
    assert out == "top level\n"


def test_a_traceback_shows_the_source_of_a_notebook_cell(client, monkeypatch):
    source, cell = "def divide():\n    return 1 / 0\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, source.splitlines(True), "<cell 1>"))
    exec(compile(source, "<cell 1>", "exec"), cell)
    remote = client.submit(cell["divide"]).exception().__cause__
    assert 'File "<cell 1>", line 2, in divide\n    return 1 / 0\n' in str(remote)


def test_each_worker_has_its_own_random_stream(tmp_path):
    source = """
        import ebbtide
        from random import gauss, random
        from numpy.random import rand
        def sample(_): return random(), gauss(), rand()
        with ebbtide.LocalCluster(1, cpu=2).client() as client:
            rows = list(client.map(sample, range(5000)))
            for _ in range(50):
                rows.append(client.submit(sample, 0).result())
                rows.append([client.submit(fn).result() for fn in (random, gauss, rand)])
        assert len({value for row in rows for value in row}) == 3 * 5100
    """
    run_script(tmp_path, source)


def test_awkward_functions_and_exceptions(client, capsys):
    @functools.singledispatch
    def kind(_):
        return "thing"

    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(a + b)

    def group():
        sys.stdout.close()
        raise ExceptionGroup("both", [KeyError(1), Odd(1, 2)])

    kind.register(int, lambda _: "number")
    assert client.submit(kind, 1).result() == "number"
    assert [type(error) for error in client.submit(group).exception().exceptions] == [KeyError, Odd]
    list(client.map(print, "ab"))
    assert sorted(capsys.readouterr().out.split()) == ["a", "b"]


def test_a_script_that_only_imports_exits_quietly(tmp_path):
    assert run_script(tmp_path, "from ebbtide import Client, LocalCluster") == ""


def test_large_results_stay_intact_and_hold_few_files_however_many_are_kept(client):
    def filled(value):
        return np.full(300_000, value)

    me = psutil.Process()
    files = me.num_fds()
    kept = []
    for value in range(200):  # Every other one is dropped, so that its memory is used again.
        result = client.submit(filled, value).result()
        result[0] = -1
        kept += [result] * (value % 2)
    assert [(a[0], a[1], a[-1]) for a in kept] == [(-1, n, n) for n in range(1, 200, 2)]
    assert me.num_fds() <= files + MAX_REGIONS + 4


@pytest.mark.skipif(sys.platform != "linux", reason="results cross as files only on Linux")
def test_a_worker_lets_go_of_a_large_result_soon_after_it_is_sent(client):
    pid, _ = client.submit(lambda: (os.getpid(), bytes(4_000_000))).result()

    def held():
        folder = Path(f"/proc/{pid}/fd")
        with contextlib.suppress(FileNotFoundError):
            files = [fd for fd in folder.iterdir() if "memfd" in os.readlink(fd)]
            return any(fd.stat().st_size >= 4_000_000 for fd in files)

    wait_for(lambda: not held())


def test_a_region_holds_what_was_written_whatever_it_held_before():
    region, huge, noise = Region.create(0), HUGE_PAGE_BYTES, random.Random(0).randbytes(24 * 2**20)
    for size in (huge - 1, 5 * huge + 3, huge, huge + 1, 11 * huge, 3, 9 * huge - 1):
        data = noise[-size:]
        region.resize(size)
        for offset in range(0, size, step := size // 3 + 1):
            region.write(offset, [data[offset : offset + step]])
        assert region.private_view()[:] == data
    with pytest.raises(ValueError, match="past the end"):
        region.write(size - 1, [b"ab"])


def test_classes_made_for_one_call_are_freed_on_both_sides(client):
    def instance(value):
        table = bytes([value]) * 2**20

        class Fleeting:
            def first(self):
                return table[0]

        return Fleeting()

    def classes_alive():
        gc.collect()
        return sum(cls.__name__ == "Fleeting" for cls in object.__subclasses__())

    alone = client.options(cpu=2)
    for value in range(200):
        assert alone.submit(lambda thing: thing.first(), instance(value)).result() == value
    most = recent.MAX_BYTES // 2**20 + 2
    assert classes_alive() <= most
    wait_for(lambda: 0 < alone.submit(classes_alive).result() <= most)


def test_the_limit_on_a_result_holds_for_each_item_of_a_map(shared_cluster):
    with shared_cluster.client(max_payload="1MiB") as client:
        sizes = [600_000] * 20 + [2_000_000, 1]
        *fitting, over, last = client.map(bytes, sizes, return_exceptions=True)
    assert [len(result) for result in fitting] == sizes[:20] and last == b"\0"
    assert isinstance(over, ebbtide.PayloadTooLarge)


def test_objects_of_one_type_are_each_pickled_in_their_own_way(shared_cluster, client):
    class Late:
        pass

    assert client.submit(echo, Late()).result() is not None
    copyreg.pickle(Late, lambda _: (str, ("registered late",)))
    with shared_cluster.client() as other:
        mixed = [other.put(1), client.put(2), other.put(3), Late(), {4: 5}.keys(), {6: 7}.keys()]
        found = client.submit(repr, mixed).result()
    del copyreg.dispatch_table[Late]
    assert found == "[1, 2, 3, 'registered late', dict_keys([4]), dict_keys([6])]"
