import contextlib
import logging
import os
import shutil
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import distributed
import pytest
from distributed import Security, Status
from distributed.comm.addressing import get_address_host_port
from support import alive, all_free, run_script, start_script, wait_for
from threadpoolctl import threadpool_info

import ebbtide
from ebbtide.dask import Cluster

HOST = "127.0.0.1"


@contextlib.contextmanager
def hosted(client, workers, cpu=1, **options):
    with (
        Cluster(client, cpu, n_workers=workers, **{"host": HOST} | options) as cluster,
        distributed.Client(cluster) as dask,
    ):
        if workers:
            dask.wait_for_workers(workers, timeout=60)
        yield cluster, dask
    assert not client.status().actors
    wait_for(lambda: all_free(client), "every lease to be freed")


def names(dask):
    """Addresses by name, as Dask sees them."""
    return {info["name"]: address for address, info in dask.scheduler_info(-1)["workers"].items()}


def nodes(dask):
    return dict(
        dask.run(lambda dask_worker: (dask_worker.name, ebbtide.context().node_id)).values()
    )


def on(dask, name, fn, *args):
    def running():
        workers = dask.scheduler_info(-1)["workers"].values()
        return any((info["name"], info["status"]) == (name, "running") for info in workers)

    wait_for(running)  # Dask lists a worker a moment before it will give it a task.
    return dask.submit(fn, *args, workers=[name], allow_other_workers=True, pure=False)


def says(cluster, words):
    return wait_for(lambda: [name for name, why in cluster.why().items() if words in why], words)


def test_busy_workers_finish_and_hand_over_before_their_leases_go(start, gate):
    _, client = start(1, cpu=4)
    with hosted(client, 4) as (cluster, dask):
        assert set(names(dask)) == set(cluster.workers)
        assert all(client.get_actor(name) == actor for name, actor in cluster.workers.items())
        futures = dask.map(gate.hold, range(12))
        gate.wait_for(4)
        cluster.scale(2)
        wait_for(lambda: len(says(cluster, "finished: 1 left")) == 2)
        assert client.nodes()[0].free["cpu"] == 0
        gate.open()
        wait_for(lambda: client.nodes()[0].free["cpu"] == 2 and len(cluster.workers) == 2)
        assert dask.gather(futures) == list(range(12))
        assert len(gate.starts) == 12
        assert set(names(dask)) == set(cluster.workers)


def test_s17_results_go_to_the_worker_that_stays(start, gate):
    _, client = start(4, cpu=1)
    with hosted(client, 4) as (cluster, dask):
        (stayer, _), *leavers = nodes(dask).items()
        parts = [
            dask.submit(gate.note, 25 * place + number, workers=[name])
            for place, name in enumerate(nodes(dask))
            for number in range(25)
        ]
        distributed.wait(parts)
        makers = {key: holder for key, (holder,) in dask.who_has(parts).items()}
        last = [on(dask, name, gate.hold, 0) for name, _ in leavers]
        gate.wait_for(103)
        drains = [client.drain(node) for _, node in leavers]
        wait_for(lambda: len(says(cluster, "1 left")) == 3)
        gate.open()
        assert [drain.result(60).interrupted for drain in drains] == [0, 0, 0]
        address = names(dask)[stayer]
        assert len(dask.has_what()[address]) == 103
        log = dask.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))[address]
        senders = {key: move["who"] for move in log for key in move["keys"] if key in makers}
        assert senders == {key: maker for key, maker in makers.items() if maker != address}
        assert dask.submit(sum, parts + last).result() == sum(range(100))
        assert len(gate.starts) == 103
        assert not {name for name, _ in leavers} & set(names(dask))


def test_s21_a_newcomer_at_a_dead_workers_address_is_spared(client, gate):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind((HOST, 0))
        ports = [each.getsockname()[1] for each in (first, second)]
    with hosted(client, 2, worker_options={"port": ports}) as (cluster, dask):
        (dead, address), (other, _) = names(dask).items()
        lease = cluster._fleet.leases[dead]
        os.kill(dask.run(os.getpid)[address], signal.SIGKILL)
        (newcomer,) = wait_for(lambda: set(names(dask)) - {dead, other}, "a replacement")
        assert names(dask)[newcomer] == address
        held = on(dask, newcomer, gate.note, "once")
        distributed.wait(held)

        cluster.sync(lease.release)  # The cleanup, late.
        assert set(names(dask)) == {other, newcomer}
        assert held.result() == "once" and gate.names == ["once"]

        pids = dask.run(os.getpid)
        cluster.scale(1)
        wait_for(lambda: len(cluster.workers) == 1)
        assert list(cluster.workers) == list(names(dask)) == [newcomer]
        wait_for(lambda: [at for at, pid in pids.items() if alive(pid)] == [address])
        del held
        cluster.scale(0)
        wait_for(lambda: all_free(client) and not any(map(alive, pids.values())))


def test_a_worker_that_cannot_be_retired_goes_on_working(client, gate):
    class Tally:
        def one(self):
            return 1

    with hosted(client, 2) as (cluster, dask):
        keeper, other = names(dask)
        held = on(dask, other, gate.note, "once")
        actor = dask.submit(Tally, actor=True, workers=[keeper]).result()
        distributed.wait(held)

        def set_paused(paused, dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = False
            dask_worker.status = Status.paused if paused else Status.running

        dask.run(set_paused, True, workers=[names(dask)[keeper]])
        wait_for(lambda: len(cluster.scheduler.running) == 1)
        cluster.scale(1)
        assert says(cluster, "Dask found no worker") == [other]
        assert dask.submit(abs, -1).result(30) == 1
        assert set(names(dask)) == {keeper, other}

        dask.run(set_paused, False, workers=[names(dask)[keeper]])
        wait_for(lambda: list(cluster.workers) == [keeper])
        cluster.scale(0)
        assert says(cluster, "Dask actor") == [keeper]
        assert actor.one().result() == 1
        assert held.result() == "once" and gate.names == ["once"]


def test_a_shrink_is_called_off_and_a_waiting_parent_does_not_block_one(client, gate):
    def parent(name):
        gate.hold(name)
        with distributed.worker_client() as inner:
            return inner.submit(str.upper, name).result()

    with hosted(client, 2) as (cluster, dask):
        before = names(dask)
        futures = [on(dask, name, parent, name) for name in before]
        gate.wait_for(2)
        cluster.scale(1)
        says(cluster, "1 left")
        cluster.scale(2)
        wait_for(lambda: len(cluster.scheduler.running) == 2)
        assert names(dask) == before
        cluster.scale(1)
        says(cluster, "1 left")
        gate.open()
        assert dask.gather(futures) == [name.upper() for name in before]
        wait_for(lambda: len(cluster.workers) == 1)
        assert len(gate.starts) == 2


def test_a_shuffle_is_right_across_a_shrink(start, gate):
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd

    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"key": draw.integers(500, size=20_000), "value": np.arange(20_000)})

    def part(number):
        (gate.hold if number == 7 else gate.note)(number)
        return frame.iloc[number::8]

    _, client = start(3, cpu=1)
    with hosted(client, 3) as (cluster, dask):
        table = dd.from_map(part, range(8), meta=frame.iloc[:0])
        shuffled = dask.persist(table.shuffle("key", shuffle_method="p2p"))
        wait_for(lambda: cluster.scheduler.plugins["shuffle"].active_shuffles, "the shuffle")
        cluster.scale(1)
        says(cluster, "a shuffle is using it")
        gate.open()
        wait_for(lambda: len(cluster.workers) == 1)
        parts = dask.gather(distributed.futures_of(shuffled))
        pd.testing.assert_frame_equal(pd.concat(parts).sort_values("value"), frame)
        assert sum(each.key.nunique() for each in parts) == frame.key.nunique()
        assert len(gate.starts) == 8


def test_a_drain_of_the_only_node_waits_for_a_replacement(start, gate):
    _, client = start(max_nodes=1, cpu=1)
    with hosted(client, 1) as (cluster, dask):
        cluster.adapt(maximum=4, minimum=1, interval=0.05)
        ((old, node),) = nodes(dask).items()
        scattered, running = dask.scatter("only copy"), dask.submit(gate.hold, "once")
        gate.wait_for(1)
        drain = client.drain(node)
        assert says(cluster, "1 left") == [old]
        assert not drain.done() and len(cluster.workers) == 2
        gate.open()
        assert drain.result(60).interrupted == 0
        assert dask.gather([scattered, running]) == ["only copy", "once"]
        assert gate.names == ["once"] and node not in nodes(dask).values()


def test_demand_grows_the_real_cluster_and_gives_it_back(start, gate):
    _, client = start(max_nodes=2, cpu=1, idle_timeout=0.2)
    with hosted(client, 0) as (cluster, dask):
        cluster.adapt(maximum=2, interval=0.05, target_duration=0.1)
        assert not client.nodes()
        futures = dask.map(gate.hold, range(8))
        assert len({node for _, node, _ in gate.wait_for(2)}) == len(client.nodes()) == 2
        gate.open()
        assert dask.gather(futures) == list(range(8))
        wait_for(lambda: len(client.nodes()) == 1, "one node to keep the results")
        assert dask.gather(futures) == list(range(8)) and len(gate.starts) == 8
        del futures
        wait_for(lambda: not client.nodes(), "every node to leave")


def test_a_size_of_none_keeps_one_worker_for_the_results_even_through_a_drain(start, gate):
    _, client = start(2, cpu=1)
    with hosted(client, 2) as (cluster, dask):
        held = [on(dask, name, gate.note, "once") for name in names(dask)]
        distributed.wait(held)
        cluster.scale(0)
        wait_for(lambda: len(cluster.workers) == 1, "one worker to take all the results")
        says(cluster, "no worker is staying")
        (node,) = nodes(dask).values()
        assert client.drain(node).result(30).interrupted == 0
        assert dask.gather(held) == gate.names == ["once"] * 2
        del held
        wait_for(lambda: not cluster.workers)


def test_a_worker_that_cannot_reach_the_scheduler_gives_its_lease_back(client, monkeypatch):
    monkeypatch.setattr("ebbtide.dask.cluster._JOIN_PATIENCE_S", 0.5, raising=False)
    with socket.socket() as deaf, hosted(client, 0) as (cluster, dask):
        deaf.bind((HOST, 0))
        cluster._links._address = f"tcp://{HOST}:{deaf.getsockname()[1]}"
        cluster.scale(1)
        with pytest.raises(ebbtide.ConfigError, match="must reach it directly"):
            dask.wait_for_workers(1, timeout=20)
        cluster.scale(0)
        wait_for(lambda: all_free(client))


def test_a_worker_is_sized_by_its_lease_and_one_that_waits_says_why(client):
    with hosted(client, 1, cpu=2, memory="600MiB") as (cluster, dask):
        (info,) = dask.scheduler_info()["workers"].values()
        assert (info["nthreads"], info["memory_limit"]) == (2, 600 * 2**20)
        threads = dask.submit(lambda: (os.environ["OMP_NUM_THREADS"], threadpool_info())).result()
        assert (threads[0], {pool["num_threads"] for pool in threads[1]}) == ("1", {1})
        cluster.scale(2)
        with pytest.raises(TimeoutError) as caught:
            dask.wait_for_workers(2, timeout=0.3)
        assert sum("running on" not in note for note in caught.value.__notes__) == 1
        cluster.scale(1)
        wait_for(lambda: list(cluster.workers) == [info["name"]])
        dask.shutdown()
        wait_for(lambda: all_free(client))


def test_workers_that_cannot_start_raise_the_cause(client):
    with hosted(client.options(fit_timeout=0), 0, cpu=64) as (cluster, dask):
        cluster.scale(1)
        with pytest.raises(ebbtide.Unschedulable):
            dask.wait_for_workers(1, timeout=30)


def is_served(address, context):
    """Dask greets a peer that it accepts."""
    with (
        contextlib.suppress(ssl.SSLError, ConnectionError),
        socket.create_connection(get_address_host_port(address), timeout=30) as plain,
        context.wrap_socket(plain) as link,
    ):
        return bool(link.recv(1))
    return False


def assert_only_members_are_served(cluster, dask):
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger = Security.temporary().get_connection_args("client")["ssl_context"]
    for context in (anonymous, stranger):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    member = cluster.security.get_connection_args("client")["ssl_context"]
    ports = [listener.contact_address for listener in cluster.scheduler.listeners]
    for address in (*ports, *names(dask).values()):
        served = [is_served(address, context) for context in (member, anonymous, stranger)]
        assert served == [True, False, False], address


def test_tls_links_admit_only_the_clusters_own_certificate(client):
    with hosted(client, 1, tls=True, silence_logs=logging.CRITICAL) as (cluster, dask):
        assert dask.submit(abs, -1).result() == 1
        assert_only_members_are_served(cluster, dask)


@pytest.fixture
def second_address():
    """One that is not loopback by its number, on the loopback device of a private network."""
    devices = {name for _, name in socket.if_nameindex()}
    isolated = devices == {"lo"} and os.geteuid() == 0 and shutil.which("ip")
    if not (isolated and Path.home().joinpath("hook").is_dir()):
        pytest.skip("it adds an address, so it runs only under tests/testbeds/loopback.sh")
    change = ["192.0.2.1/32", "dev", "lo"]
    subprocess.run(["ip", "address", "add", *change], check=True)
    yield "192.0.2.1"
    subprocess.run(["ip", "address", "del", *change], check=True)


def test_links_beyond_loopback_use_tls_unasked(second_address, standing):
    standing.address = f"{second_address}:0"
    standing.head()
    standing.node("--cpu", "1")
    with standing.client() as client:
        wait_for(client.nodes)
        with hosted(client, 1, host=None) as (cluster, dask):
            (address,) = names(dask).values()
            assert address.startswith(f"tls://{second_address}:")
            assert dask.submit(abs, -1).result() == 1
            assert_only_members_are_served(cluster, dask)
            assert dask.run(lambda dask_worker: dask_worker.http_server.address) == {address: HOST}
        with pytest.raises(ebbtide.ConfigError, match="pass host="), hosted(client, 1):
            pass


OWNER = """
    import os, sys, distributed, ebbtide, ebbtide.dask

    client = ebbtide.Client(sys.argv[1], token=os.environ["TOKEN"])
    cluster = ebbtide.dask.Cluster(client, cpu=2, n_workers=2, host="127.0.0.1")
    print(distributed.Client(cluster).submit(os.getpid).result())
    input()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_outlives_an_owner_that_never_closes(shared_cluster, client, tmp_path, killed):
    env = os.environ | {"TOKEN": shared_cluster.token}
    owner = start_script(tmp_path, OWNER, shared_cluster.address, env=env)
    pid = int(owner.stdout.readline())
    if killed:
        owner.kill()
    _, errors = owner.communicate("\n", timeout=30)
    assert "Traceback" not in errors and owner.returncode == (-9 if killed else 0)
    wait_for(lambda: all_free(client) and not alive(pid) and not client.status().actors)


def test_a_client_can_shut_down_under_an_open_cluster(shared_cluster, client):
    with shared_cluster.client() as owner:
        cluster = Cluster(owner, cpu=2, n_workers=2, host=HOST)
        cluster.wait_for_workers(1)
    with cluster, pytest.raises(RuntimeError, match="shut"):
        cluster.wait_for_workers(2, timeout=30)
    wait_for(lambda: all_free(client))


def test_bad_input_is_named(client):
    for error, words, options in [
        (ValueError, "cpu", {"cpu": -1}),
        (TypeError, "n_workers", {"n_workers": 1.5}),
        (ValueError, "nodes reach", {"host": "0.0.0.0"}),
        (ValueError, "cannot set security", {"worker_options": {"security": None}}),
    ]:
        with pytest.raises(error, match=words):
            Cluster(client, **options)
    with pytest.raises(TypeError, match=r"ebbtide\.Client"):
        Cluster("127.0.0.1:1")
    with Cluster(client, host=HOST) as cluster:
        with pytest.raises(ValueError, match="negative"):
            cluster.scale(-1)
        with pytest.raises(ValueError, match="above maximum"):
            cluster.adapt(minimum=2, maximum=1)
    cluster.close()
    with pytest.raises(RuntimeError, match="closed"):
        cluster.scale(1)


def test_a_missing_extra_is_named(tmp_path):
    script = """
        import sys
        sys.modules["distributed"] = None
        try:
            import ebbtide.dask
        except ImportError as error:
            print(error)
    """
    assert "dask extra" in run_script(tmp_path, script)
