"""Real processes that die, freeze and are interrupted."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from support import alive, all_free, echo, run_script, start_script, wait_for, where

import ebbtide

PRELUDE = f"""
        import os, sys
        sys.path.append({os.path.dirname(__file__)!r})
        import ebbtide, support
        gate = support.Gate(os.path.dirname(__file__))
"""


def test_s31_a_poison_task(client, gate):
    client = client.options(retries=2)
    list(client.map(echo, range(10)))
    futures = [client.submit(lambda: ebbtide.context().attempt) for _ in range(25)]
    poison = client.submit(gate.crash)
    futures += [client.submit(lambda: ebbtide.context().attempt) for _ in range(25)]
    with pytest.raises(ebbtide.WorkerLost, match=r"after 3 attempts.*SIGKILL"):
        poison.result()
    assert [future.result() for future in futures] == [1] * 50
    both = [client.submit(gate.hold) for _ in range(2)]
    assert len(gate.wait_for(5)) == 5 and not any(future.done() for future in both)


def test_an_exit_code_is_named(client):
    with pytest.raises(ebbtide.WorkerLost, match=r"after 4 attempts.*exited with code 7"):
        client.submit(os._exit, 7).result()


def start_daemons():
    """A child in a session of its own, its child, and an orphan that ignores SIGTERM."""
    quiet = {"stdout": subprocess.PIPE, "start_new_session": True, "env": {}}
    family = subprocess.Popen(["/bin/sh", "-c", "/bin/sleep 600 & echo $!; wait"], **quiet)
    stubborn = 'trap "" TERM; /bin/sleep 600 >/dev/null 2>&1 & echo $!'
    orphan = subprocess.run(["/bin/sh", "-c", stubborn], **quiet)
    return [family.pid, int(family.stdout.readline()), int(orphan.stdout)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt others")
def test_daemons_end_with_their_worker_and_no_sooner(start):
    class Host:
        start = staticmethod(start_daemons)

    _, client = start(1, cpu=1)
    first, second = client.actor(Host), client.actor(Host)
    doomed, spared = first.start().result(), second.start().result()
    client.kill(first)
    wait_for(lambda: not any(map(alive, doomed)))
    assert all(map(alive, spared))
    os.kill(client.nodes()[0].pid, signal.SIGKILL)
    wait_for(lambda: not any(map(alive, spared)))


def test_a_killed_node_costs_a_retry_and_takes_its_processes_with_it(start, gate):
    def with_child(name):
        child = subprocess.Popen(["sleep", "600"])
        return gate.hold(f"{name}:{child.pid}")

    _, client = start(1, cpu=2)
    retried = client.submit(with_child, "retried")
    once = client.options(retries=0).submit(with_child, "once")
    first = gate.wait_for(2)
    os.kill(client.nodes()[0].pid, signal.SIGKILL)
    with pytest.raises(
        ebbtide.WorkerLost, match=r"node local-\S+ was lost: it was killed by SIGKILL"
    ):
        once.result()
    gate.wait_for(3)
    pids = [pid for name, _, worker in first for pid in (worker, name.split(":")[1])]
    wait_for(lambda: not any(map(alive, pids)))
    gate.open()
    assert retried.result().startswith("retried")


def test_s28_a_zombie_comes_back(standing, gate):
    standing.head("heartbeat_timeout = 1")
    zombie = standing.node("--cpu", "2")
    with standing.client() as client:
        wait_for(client.nodes)
        futures = [client.submit(lambda: (gate.hold(), where())[1]) for _ in range(2)]
        [(_, frozen, _), _] = gate.wait_for(2)
        standing.node("--cpu", "2")
        wait_for(lambda: len(client.nodes()) == 2)
        zombie.send_signal(signal.SIGSTOP)
        gate.wait_for(4)
        gate.open()
        zombie.send_signal(signal.SIGCONT)
        assert zombie.wait() == 1
        [survivor] = client.nodes()
        assert [future.result() for future in futures] == [survivor.id] * 2 != [frozen] * 2


def test_s30_busy_is_not_dead(start, gate):
    def hold_the_gil():
        gate.note()
        return ctypes.PyDLL(None).sleep(4)

    _, client = start(1, cpu=2, heartbeat_timeout=1.5)
    [node] = client.nodes()
    future = client.submit(hold_the_gil)
    gate.wait_for(1)
    assert client.submit(where).result() == node.id
    assert future.result() == 0
    assert len(gate.starts) == 1 and [n.id for n in client.nodes()] == [node.id]


def test_the_worst_offender_is_killed_under_memory_pressure(start, gate):
    def hog():
        held = b"x" * 500_000_000
        return gate.hold(len(held))

    _, client = start(1, cpu=2, memory="300MB")
    modest = client.options(retries=0).submit(gate.hold, "modest")
    with pytest.raises(ebbtide.WorkerLost, match="ran out of memory"):
        client.options(retries=0).submit(hog).result()
    gate.open()
    assert modest.result() == "modest"


def test_a_lost_head_fails_the_calls(start, gate):
    _, client = start(1)
    future = client.submit(gate.hold)
    [(_, _, worker)] = gate.wait_for(1)
    psutil.Process(client.nodes()[0].pid).parent().kill()
    with pytest.raises(ebbtide.ClusterUnavailable):
        future.result()
    with pytest.raises(ebbtide.ClusterUnavailable):
        client.submit(echo, 1)
    wait_for(lambda: not alive(worker))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_s29_nothing_outlives_its_script(tmp_path, gate, how):
    script = start_script(
        tmp_path,
        PRELUDE
        + """
        cluster = ebbtide.LocalCluster(2, cpu=1)
        future = cluster.client().submit(gate.hold)
        print(cluster.address)
        future.result()
        """,
        start_new_session=True,
    )
    host, port = script.stdout.readline().split(":")
    gate.wait_for(1)
    family = psutil.Process(script.pid).children(recursive=True)
    assert len(family) == 6  # The head, two nodes, their fork servers and one worker.
    os.killpg(script.pid, how)
    script.communicate()
    wait_for(lambda: not any(alive(process.pid) for process in family))
    socket.create_server((host, int(port))).close()


def test_a_killed_client_frees_what_it_held(shared_cluster, client, tmp_path, gate):
    script = start_script(
        tmp_path,
        PRELUDE + "        list(ebbtide.Client().map(gate.hold, range(9)))",
        env=os.environ
        | {"EBBTIDE_ADDRESS": shared_cluster.address, "EBBTIDE_TOKEN": shared_cluster.token},
    )
    workers = [pid for _, _, pid in gate.wait_for(2)]
    script.kill()
    script.communicate()
    wait_for(lambda: all_free(client) and not any(map(alive, workers)))
    assert not client.status().waiting


def test_a_stuck_client_blocks_nobody(shared_cluster, client, tmp_path, gate):
    script = start_script(
        tmp_path,
        PRELUDE
        + """
        client = ebbtide.Client(sys.argv[1], token=sys.argv[2])
        print(sum(client.map(gate.hold, range(9))))
        """,
        shared_cluster.address,
        shared_cluster.token,
    )
    gate.wait_for(2)
    script.send_signal(signal.SIGSTOP)
    gate.open()
    assert client.options(cpu=2).submit(echo, 1).result() == 1
    script.send_signal(signal.SIGCONT)
    assert script.communicate() == ("36\n", "") and len(gate.starts) == 9


def test_a_script_that_ends_waits_for_its_calls(tmp_path):
    source = """
        import time, ebbtide
        client = ebbtide.Client()
        slow = client.submit(time.sleep, 0.3)
        client.submit(print, "ran after", slow).add_done_callback(lambda _: print("called back"))
    """
    assert run_script(tmp_path, source) == "ran after None\ncalled back\n"


def test_s5_ctrl_c_interrupts_the_wait_and_not_the_cluster(tmp_path, gate):
    script = start_script(
        tmp_path,
        PRELUDE
        + """
        cluster = ebbtide.LocalCluster(2, cpu=1)
        client = cluster.client()
        slow = client.submit(gate.hold)
        dependent = client.submit(support.echo, slow)
        try:
            print("waiting")
            slow.result()
        except KeyboardInterrupt:
            print(len(client.nodes()), client.submit(abs, -1).result(), slow.running())
        cluster.close()
        print(slow.cancelled(), dependent.cancelled())
        """,
        start_new_session=True,
    )
    assert script.stdout.readline() == "waiting\n"
    gate.wait_for(1)
    os.killpg(script.pid, signal.SIGINT)
    assert script.communicate() == ("2 1 True\nTrue True\n", "")


def test_s6_the_caller_forks(tmp_path):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        client = ebbtide.Client()
        futures = [client.submit(gate.hold, n) for n in range(5)]
        if not (child := os.fork()):
            for attempt in (lambda: client.submit(abs, 1), futures[0].result, client.nodes):
                try:
                    attempt()
                except ebbtide.EbbtideError as error:
                    print("forked" in str(error))
            client.shutdown()
            with ebbtide.Client() as own:
                print(own.submit(abs, -2).result())
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        gate.open()
        print([future.result() for future in futures], client.submit(abs, -3).result())
    """
    assert run_script(tmp_path, PRELUDE + source) == "True\nTrue\nTrue\n2\n[0, 1, 2, 3, 4] 3\n"


def test_a_task_may_use_multiprocessing(client):
    def nested():
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(abs, [-1, -2]), pool.apply(time.sleep, (0,))

    assert client.submit(nested).result() == ([1, 2], None)


@pytest.mark.parametrize("relay", ["0", "1"])
def test_a_stuck_client_with_results_and_output_unread_blocks_nobody(
    standing, tmp_path, gate, relay
):
    source = """
        import random
        def produce(seed):
            gate.hold()
            for _ in range(400):
                print("x" * 65535)
            return random.Random(seed).randbytes(40_000_000)

        client = ebbtide.Client(sys.argv[1], token=sys.argv[2])
        futures = [client.submit(produce, seed) for seed in range(2)]
        for seed, future in enumerate(futures):
            assert future.result() == random.Random(seed).randbytes(40_000_000)
    """
    standing.head()
    standing.node("--cpu", "2", "--listen", "127.0.0.1:0")
    env = os.environ | {"EBBTIDE_RELAY": relay}
    with standing.client() as client:
        wait_for(client.nodes)
        script = start_script(tmp_path, PRELUDE + source, standing.address, standing.token, env=env)
        gate.wait_for(2)
        script.send_signal(signal.SIGSTOP)
        gate.open()
        other = client.options(cpu=2).submit(echo, 1)
        try:
            assert other.result(30) == 1
        finally:
            script.send_signal(signal.SIGCONT)
            output, errors = script.communicate()
    assert (len(output), errors, len(gate.starts)) == (2 * 400 * 65536, "", 2)
