"""Values that are shared with `put`."""

import gc
import os

import numpy as np
import psutil
import pytest
from support import Counter, echo, wait_for

import ebbtide

linux = pytest.mark.skipif(not os.path.isdir("/proc"), reason="looks at /proc")


def regions(*pids):
    """The distinct pieces of shared memory that these processes and their children have open."""
    found = set()
    for root in map(psutil.Process, pids):
        for process in (root, *root.children(True)):
            for fd in os.scandir(f"/proc/{process.pid}/fd"):
                try:
                    if "memfd:ebbtide" in os.readlink(fd):
                        found.add(os.stat(fd).st_ino)
                except FileNotFoundError:
                    continue
    return found


def no_region_is_left():
    gc.collect()  # Each time, since an earlier client's thread may still have been ending.
    return not regions(os.getpid())


@pytest.mark.parametrize("count", [3, 50_000, 2_000_000])
def test_a_shared_array_is_fixed_and_read_only(client, count):
    array = np.ones(count)
    shared = client.put({"x": array})
    array[:] = 2
    assert client.submit(lambda d: d["x"].sum(), shared).result() == count
    assert client.submit(lambda: shared["x"].sum()).result() == count
    assert sum(client.map(lambda d: d[0]["x"][0], [[shared]] * 100)) == 100
    assert (
        shared.get()["x"].sum() == client.submit(echo, client.put([shared])).result()[0]["x"].sum()
    )
    with pytest.raises(ValueError, match="read-only"):
        client.submit(lambda d: d["x"].fill(0), shared).result()


@linux
def test_it_is_read_in_place_and_freed_with_its_last_reference(client):
    def backing(array):
        address = array.ctypes.data
        maps = psutil.Process().memory_maps(grouped=False)
        [path] = (
            m.path for m in maps if address in range(*(int(n, 16) for n in m.addr.split("-")))
        )
        return path

    wait_for(no_region_is_left)
    shared = client.put(np.ones(1_000_000))
    assert all("memfd:ebbtide" in path for path in client.map(backing, [shared] * 8))
    assert client.submit(lambda: len(shared)).result() == 1_000_000
    assert len(regions(os.getpid())) == 1
    shared = None
    wait_for(lambda: not regions(os.getpid()))


def test_memory_that_a_worker_still_reads_is_never_reused(client):
    class Keeper:
        def keep(self, array):
            self.array = array

        def total(self):
            return self.array.sum()

    keeper = client.actor(Keeper)
    keeper.keep(client.put(np.ones(1_000_000))).result()
    for value in range(2, 30):
        assert client.submit(np.max, client.put(np.full(1_000_000, float(value)))).result() == value
    assert keeper.total().result() == 1_000_000


@linux
def test_over_tcp_it_goes_to_each_node_once_and_the_cache_has_a_bound(standing):
    standing.head()
    node = standing.node("--cpu", "2", "--memory", "1GB", "--listen", "127.0.0.1:0")
    with standing.client() as client:
        wait_for(client.nodes)
        values = [client.put(np.full(40_000_000, n, np.uint8)) for n in range(12)]
        assert list(client.map(np.max, [values[0]] * 8)) == [0] * 8
        assert len(regions(node.pid)) == 1
        for _ in range(2):
            assert [client.submit(np.max, value).result() for value in values] == list(range(12))
        wait_for(lambda: len(regions(node.pid)) <= 7)


def test_a_future_cannot_be_put(client):
    with pytest.raises(TypeError, match="cannot hold a future"):
        client.put([client.submit(echo, 1)])
    assert isinstance(client.put(1), ebbtide.Shared)


@linux
def test_actors_that_are_made_from_one_value_share_it(client):
    weights = client.put(np.ones(1_000_000))
    actors = [client.actor(Counter, weights) for _ in range(4)]
    assert [actor.run(int).result() for actor in actors] == [0] * 4
    assert len(regions(client.nodes()[0].pid)) == 1


@linux
def test_a_value_that_outlives_its_client_is_freed_with_its_handle(shared_cluster):
    wait_for(no_region_is_left)
    with shared_cluster.client() as client:
        shared = client.put(np.ones(1_000_000))
    assert regions(os.getpid())
    del shared
    assert not regions(os.getpid())
