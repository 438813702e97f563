"""What every provider must do, through a real head and manager, with real nodes."""

import os
import random
import signal
import subprocess

import pytest
from support import wait_for, where

CYCLES = int(os.environ.get("EBBTIDE_CYCLES", 4))

pytestmark = pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")


def until(condition, what):
    return wait_for(condition, what, patience_s=60, every_s=0.05)


def test_s21_shrinking_stops_exactly_the_drained_nodes_and_reruns_nothing(deployment, gate):
    client, bed = deployment.start(deployment.table(max_nodes=3)), deployment.bed
    futures = [client.options(retries=0).submit(gate.hold, n) for n in range(3)]
    nodes = {name: node for name, node, _ in until(lambda: gate.starts[2:] and gate.starts, "3")}
    assert sorted(bed.held()) == sorted(nodes.values())

    bed.kill(nodes["0"])
    assert "was lost" in str(futures[0].exception())
    drained = client.drain(nodes["1"])
    until(lambda: deployment.ids("draining") == {nodes["1"]}, "the drain")
    until(lambda: sorted(bed.held()) == sorted([nodes["1"], nodes["2"]]), "the dead one to go")
    assert set(deployment.calls("stop")) <= {nodes["0"]}

    gate.open()
    assert [future.result() for future in futures[1:]] == [1, 2]
    assert drained.result().interrupted == 0 and gate.names == ["0", "1", "2"]
    deployment.wait_until_empty()


@pytest.mark.parametrize("fault", ["refuse", "stall"])
def test_s22_failed_launches_fall_through_say_why_and_recover(deployment, fault):
    first = deployment.table(priority=1, boot_timeout=3 if fault == "stall" else 60)
    second = '[[manager]]\nname = "spare"\ncpu = 1\nidle_timeout = 0.1\n'
    first = first.replace("\n", "\nlabels.kind = 'a'\n", 1)
    config = f'policy = "waterfall"\n{first}{second}'
    getattr(deployment.bed, fault)(True)
    client = deployment.start(config)
    assert client.submit(where).result().startswith("spare-")

    reason = deployment.bed.refusal if fault == "refuse" else "did not join within 3 s"
    assert reason in client.status().managers[0].error
    future = client.options(labels={"kind": "a"}).submit(where)
    assert reason in until(lambda: "failed" in (why := client.why(future)) and why, "a reason")
    assert len(deployment.bed.held()) <= 1 and len(deployment.calls("launch")) < 6

    getattr(deployment.bed, fault)(False)
    if fault == "refuse":  # The other's boot timeout is too short for some services.
        assert future.result().startswith("work-")
    else:
        assert future.cancel()
    deployment.wait_until_empty()


def test_s23_queued_launches_are_cancelled_first_and_on_closing(deployment, gate):
    client, bed = deployment.start(deployment.table(max_nodes=5)), deployment.bed
    running = [client.submit(gate.hold, n) for n in range(2)]
    joined = sorted(node for _, node, _ in until(lambda: gate.starts[1:] and gate.starts, "2"))
    bed.stall(True)
    queued = [client.submit(where) for _ in range(3)]
    until(lambda: len(bed.held()) == 5, "three more launches")
    assert all(future.cancel() for future in queued)
    until(lambda: sorted(bed.held()) == joined, "the queued launches to be cancelled")

    queued = [client.submit(where) for _ in range(2)]
    until(lambda: len(bed.held()) == 4, "two more launches")
    deployment.head.send_signal(signal.SIGTERM)
    assert deployment.head.wait() == 0
    until(lambda: sorted(bed.held()) == joined, "closing to cancel the queued launches")
    gate.open()
    assert [future.result() for future in running] == [0, 1]


def test_s24_late_and_throttled_answers_launch_nothing_twice(deployment, gate):
    deployment.fault("lag", "throttle")
    client = deployment.start(deployment.table(max_nodes=9))
    futures = [client.submit(gate.hold, n) for n in range(3)]
    until(lambda: len(gate.starts) == 3, "three nodes")
    listings = len(deployment.calls("list"))
    until(lambda: len(deployment.calls("list")) > listings + 5, "the lag to pass")
    assert len(deployment.calls("launch")) == 3 and not deployment.calls("stop")
    assert deployment.calls("throttled")
    gate.open()
    assert [future.result() for future in futures] == [0, 1, 2] and len(gate.starts) == 3
    deployment.wait_until_empty()


def test_s25_losses_are_found_with_no_event(deployment, gate):
    deployment.fault("deaf")
    client, bed = deployment.start(deployment.table(max_nodes=3)), deployment.bed
    futures = [client.submit(gate.hold, n) for n in range(2)]
    joined = until(lambda: gate.starts[1:] and gate.starts, "two nodes")[0][1]
    bed.stall(True)
    futures.append(client.submit(gate.hold, 2))
    until(lambda: len(bed.held()) == 3, "a third launch")
    [booting] = deployment.ids("booting")
    bed.kill(booting)
    bed.kill(joined)
    bed.stall(False)
    until(lambda: len(deployment.ids("ready") - {joined}) == 3, "two replacements")
    assert {node.id for node in client.status().nodes} == set(bed.held())
    gate.open()
    assert [future.result() for future in futures] == [0, 1, 2]
    deployment.wait_until_empty()


def test_s26_a_manager_that_dies_as_it_launches_leaves_one_node(deployment, gate):
    deployment.fault("die")
    client = deployment.start(deployment.table(max_nodes=3), apart=True)
    future = client.submit(gate.hold)
    assert deployment.manager.wait() == -signal.SIGKILL
    deployment.start_manager()
    [(_, node, _)] = until(lambda: gate.starts, "the task")
    until(lambda: deployment.bed.held() == [node], "exactly one node")
    assert [(n.id, n.manager) for n in client.status().nodes] == [(node, "work")]

    deployment.manager.kill()
    until(lambda: not client.status().managers[0].connected, "the head to miss its manager")
    gate.open()
    future.result()
    assert len(gate.starts) == 1
    deployment.start_manager()
    deployment.wait_until_empty()


def test_a_notice_drains_the_node_and_a_replacement_starts_at_once(deployment, gate):
    client = deployment.start(deployment.table(max_nodes=1))
    future = client.options(retries=0).submit(gate.hold)
    [(_, node, _)] = until(lambda: gate.starts, "the task")
    deployment.bed.evict(node)
    until(lambda: deployment.ids("draining") == {node} and deployment.ids("ready"), "another")
    assert client.submit(where).result() != node
    gate.open()
    future.result()
    assert client.status().managers[0].error is None
    deployment.wait_until_empty()


def test_check_runs_one_node_and_leaves_another_clusters_alone(deployment, gate):
    client, bed = deployment.start(deployment.table(plain=True)), deployment.bed
    future = client.options(retries=0).submit(gate.hold)
    [(_, node, _)] = until(lambda: gate.starts, "the task")
    options = "--config", deployment.folder / "head.toml", "--listen", f"{bed.host}:0"
    command = deployment.standing.command("manager", "check", *options, state=None)
    env = os.environ | deployment.standing.env

    passed = subprocess.run(command, capture_output=True, text=True, env=env)
    assert passed.returncode == 0 and "ran a task" in passed.stdout, passed.stderr
    bed.refuse(True)
    failed = subprocess.run(command, capture_output=True, text=True, env=env)
    assert failed.returncode == 1 and bed.refusal in failed.stderr
    until(lambda: bed.held() == [node], "the checks' nodes to go")
    gate.open()
    future.result()


@pytest.mark.timeout(120 + 20 * CYCLES)
def test_no_machine_is_left_after_cycles_with_kills_of_head_and_manager(deployment, gate):
    client = deployment.start(deployment.table(max_nodes=2, boot_timeout=30), apart=True)
    chance = random.Random(0)

    def kill_one():
        victim = chance.choice([deployment.head, deployment.manager])
        victim.kill()
        victim.wait()
        if victim is deployment.head:
            deployment.head = deployment.standing.head()
        else:
            deployment.start_manager()

    for cycle in range(CYCLES):
        launches, stops = (len(deployment.calls(kind)) for kind in ("launch", "stop"))
        futures = [client.submit(gate.note, f"{cycle}.{n}") for n in range(4)]
        if cycle % 2 == 0:  # As it grows,
            wait_for(lambda n=launches: len(deployment.calls("launch")) > n, "a launch", 60)
            kill_one()
        assert len([future.result() for future in futures]) == 4
        if cycle % 2 == 1:  # or as it shrinks.
            wait_for(lambda n=stops: deployment.calls("stop")[n:] or not deployment.ids("ready"))
            kill_one()
        deployment.wait_until_empty()
    assert len(gate.names) == len(set(gate.names)) == 4 * CYCLES
