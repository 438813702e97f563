"""A head that is killed and comes back, or is replaced by a standby."""

import concurrent.futures as cf
import os
import signal
import socket
import sqlite3
import subprocess
from pathlib import Path

import pytest
from support import Counter, alive, all_free, echo, wait_for, where
from testbeds import postgres

import ebbtide
from ebbtide.head import records, store
from ebbtide.providers.local import _find_nodes

MANAGER = '[[manager]]\nname = "batch"\ncpu = 1\nmax_nodes = 3\nidle_timeout = 0.5\n'


def kill(process):
    process.kill()
    process.wait()


def test_work_goes_on_while_the_head_is_down_and_nothing_runs_twice(standing, gate):
    head = standing.head()
    standing.node("--cpu", "2")
    with standing.client() as client:
        wait_for(client.nodes)
        counter = client.actor(Counter)
        counter.add(1).result()
        parent = client.submit(
            lambda: (gate.hold("parent"), ebbtide.Client().submit(echo, 1).result())
        )
        queued = [client.options(retries=0).submit(gate.hold, n) for n in range(5)]
        gate.wait_for(2)
        kill(head)
        gate.open()
        assert parent.result(20) == ("parent", 1) and not cf.wait(queued, 20).not_done
        assert counter.add(1).result(20) == 2
        late_actor, late_task = client.actor(Counter, 5), client.options(cpu=2).submit(echo, 2)
        assert "out of touch" in client.why(late_task)
        standing.head()
        assert (late_actor.add(1).result(), late_task.result(), counter.add(1).result()) == (
            6,
            2,
            3,
        )
        assert len(gate.starts) == 6 and client.status().epoch == 2


def test_s27_the_head_restarts(standing):
    head = standing.head(MANAGER)
    with standing.client() as client:
        group = client.group([{"cpu": 1}] * 3)
        named = client.options(name="kept", detached=True, group=group, bundle=0).actor(Counter, 1)
        assert group.wait(20) and named.add(1).result() == 2
        pids = {node.id: node.pid for node in client.nodes()}
        *kept, lost = group.nodes
        kill(head)
        os.kill(pids[lost], signal.SIGKILL)
        standing.head()
        wait_for(lambda: group.nodes[2] not in (lost, None))
        assert group.nodes[:2] == kept and client.get_actor("kept").add(1).result() == 3
        assert {node.pid for node in client.nodes()} >= {pids[node] for node in kept}
        group.remove()
        wait_for(lambda: not client.status().nodes)
        assert not any(map(alive, pids.values())) and not client.status().actors
        assert client.submit(where).result() not in pids


def test_s26_a_launch_that_was_under_way_is_adopted_or_made_again(standing):
    head = standing.head(MANAGER + "min_nodes = 3")
    assert "booting" in head.stderr.readline()
    kill(head)
    standing.head()
    with standing.client() as client:
        wait_for(lambda: len(client.nodes()) == 3)
        prefix = client.nodes()[0].id.rpartition("-")[0]
        assert {n: p.pid for n, p in _find_nodes(f"{prefix}-").items()} == {
            n.id: n.pid for n in client.nodes()
        }
        for node in client.nodes():
            client.drain(node).result()


def test_a_drain_and_a_revocation_outlive_the_head(standing, gate):
    head = standing.head()
    node = standing.node()
    token = standing.create_token("alice")
    standing.run("token", "revoke", "alice")
    with standing.client() as client:
        future = client.submit(gate.hold, 1)
        drained = client.drain(gate.wait_for(1)[0][1])
        wait_for(lambda: client.nodes()[0].state == "draining")
        kill(head)
        standing.head()
        assert client.nodes()[0].state == "draining"
        # A node that ends its drain while it is out of touch takes its figures with it.
        wait_for(lambda: "has been draining" in client.why(client.nodes()[0]))
        gate.open()
        assert (future.result(), drained.result().finished, node.wait()) == (1, 1, 0)
    with pytest.raises(ebbtide.AuthError):
        standing.client(token)


def test_the_actors_of_a_client_that_does_not_come_back_end(standing):
    head = standing.head("client_timeout = 0.2")
    standing.node()
    gone = standing.client()
    pid = gone.options(cpu=1).actor(Counter).pid().result()
    kill(head)
    gone._session.shutdown(wait=True, abort=True)
    standing.head()
    wait_for(lambda: not alive(pid))
    with standing.client() as client:
        wait_for(lambda: all_free(client))


def test_nodes_and_clients_give_up_on_a_head_that_never_returns(standing, gate):
    head = standing.head("orphan_timeout = 5")
    node = standing.node()
    future = standing.client().submit(gate.hold)
    [(_, _, worker)] = gate.wait_for(1)
    kill(head)
    assert node.wait(20) == 1 and "for 5 s" in node.stderr.read() and not alive(worker)
    assert isinstance(future.exception(20), ebbtide.ClusterUnavailable)


def test_a_node_that_the_head_could_never_reach_is_not_taken_for_dead(standing):
    head = standing.head()
    with socket.socket() as closed, standing.client() as client:
        closed.bind(("127.0.0.1", 0))
        standing.node("--advertise", f"127.0.0.1:{closed.getsockname()[1]}")
        [node] = wait_for(client.nodes)
        kill(head)
        standing.head()
        wait_for(lambda: "is idle" in client.why(node))


def test_the_nodes_of_a_manager_that_is_gone_from_the_config_leave(standing):
    head = standing.head(MANAGER + "min_nodes = 2")
    with standing.client() as client:
        first, second = wait_for(lambda: len(found := client.nodes()) == 2 and found)
        kill(head)
        os.kill(first.pid, signal.SIGKILL)
        standing.head("heartbeat_timeout = 3")
        wait_for(lambda: not client.status().nodes and not alive(second.pid))
        assert not client.status().managers


def refusal(standing, *args):
    command = standing.command("head", "--listen", "127.0.0.1:0", *args)
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


def test_a_second_head_on_one_folder_is_refused(standing):
    standing.head()
    assert "another head is using" in refusal(standing)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE ebbtide_meta SET version = 99", "format 99"),
        ("UPDATE ebbtide_records SET body = x'c1'", "cannot be used"),
        ("DROP TABLE ebbtide_meta", "no such table"),
        (lambda data: b"", "it is empty"),
        (lambda data: data[:5000], "state.sqlite"),
        (lambda data: b"not a database" * 100, "not a database"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_and_left_untouched(standing, damage, message):
    kill(standing.head())
    path = standing.folder / "state" / store.FILE_NAME
    if callable(damage):
        path.write_bytes(damage(path.read_bytes()))
    else:
        connection = sqlite3.connect(path, isolation_level=None)
        connection.execute(damage)
        connection.close()
    before = path.read_bytes()
    assert message in refusal(standing)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "dump", sorted(Path(__file__).parent.glob("stores/*.sql")), ids=lambda p: p.stem
)
def test_a_store_of_each_format_opens_whole(standing, dump):
    (standing.folder / "state").mkdir()
    connection = sqlite3.connect(standing.folder / "state" / store.FILE_NAME)
    connection.executescript(dump.read_text())
    connection.close()
    standing.head()
    assert "alice" in standing.run("token", "list").stdout
    with standing.client() as client:
        status = client.status()
        assert [len(part) for part in (status.nodes, status.actors, status.groups)] == [1, 1, 1]
        assert "add" in dir(client.get_actor("kept"))


def test_a_migration_is_all_or_nothing(tmp_path, monkeypatch):
    opened, _ = store.open_sqlite(tmp_path)
    opened.commit([("upload", "a", b"1")])
    opened.close()
    rename = "UPDATE ebbtide_records SET name = 'b'"
    monkeypatch.setattr(store, "MIGRATIONS", [*store.MIGRATIONS, [rename, "not SQL"]])
    with pytest.raises(ebbtide.StoreError):
        store.open_sqlite(tmp_path)
    store.MIGRATIONS[-1] = ["UPDATE ebbtide_records SET name = name || '2'"]
    opened, state = store.open_sqlite(tmp_path)
    opened.close()
    assert state == records.State(upload={"a2": b"1"})


def test_a_head_that_was_replaced_can_write_nothing(tmp_path):
    (old, _), (new, _) = store.open_sqlite(tmp_path), store.open_sqlite(tmp_path)
    for attempt in (old.confirm, lambda: old.commit([("upload", "a", b"")])):
        with pytest.raises(ebbtide.StoreError, match="another head has taken over"):
            attempt()
    old.close()
    assert new.read() == records.State()
    new.close()


@pytest.fixture
def database():
    if not postgres.programs():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    with postgres.server() as url:
        yield url


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_standby_takes_over(database, standing, gate, how):
    leader = standing.head("heartbeat_timeout = 8", "--store", database)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        other = f"127.0.0.1:{spare.getsockname()[1]}"
    standby = standing.spawn("head", "--listen", other, state="other", EBBTIDE_STORE=database)
    assert "standing by" in standby.stderr.readline()
    standing.address = f"{other},{standing.address}"
    standing.node("--cpu", "2")
    with ebbtide.Client(standing.address.split(","), token=standing.token) as client:
        wait_for(client.nodes)
        counter = client.options(name="kept").actor(Counter)
        running = client.options(retries=0).submit(gate.hold, counter.add(1))
        gate.wait_for(1)
        leader.send_signal(how)
        assert client.options(cpu=0.5).submit(echo, 1).result(30) == 1
        leader.send_signal(signal.SIGCONT)
        assert leader.wait(20) != 0
        gate.open()
        assert (running.result(), client.get_actor("kept").add(1).result()) == (1, 2)
        assert client.status().epoch == 2 and len(gate.starts) == 1


def test_a_bad_store_is_named_without_its_password(standing):
    for url in ("postgresql://me:hunter2@/db?host=/nonexistent", "postgres ql://me:hunter2@x"):
        assert "hunter2" not in refusal(standing, "--store", url)
