"""What only the head can put right for Symphony: late starts, second starts and a lost journal."""

import os
import shutil

import pytest
from support import wait_for, where

from ebbtide.providers.symphony.settings import PASSWORD_VARIABLE

pytestmark = [
    pytest.mark.parametrize("deployment", ["symphony"], indirect=True),
    pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning"),
]


@pytest.mark.parametrize("journal", ["kept", "lost"])
def test_a_node_works_through_a_restart_of_its_manager(deployment, gate, journal):
    client, grid = deployment.start(deployment.table(), apart=True), deployment.bed.grid
    future = client.options(retries=0).submit(gate.hold, "done")
    [(_, node, _)] = gate.wait_for(1)
    deployment.manager.kill()
    deployment.manager.wait()
    if journal == "lost":
        shutil.rmtree(deployment.folder / "journal")
    listings = len(deployment.calls("list"))
    deployment.start_manager()
    wait_for(lambda: len(deployment.calls("list")) > listings + 1, "listings")
    assert node in deployment.ids("ready", "draining")
    gate.open()
    assert future.result() == "done"
    deployment.wait_until_empty()
    assert grid.open() == ([node] if journal == "lost" else [])


def test_a_withdrawn_task_that_starts_late_is_refused_once(deployment):
    grid = deployment.bed.grid
    grid.stalled, grid.type["taskRetryLimit"] = True, "3"
    grid.rejections = dict.fromkeys(["destroy", "disconnect", "soamcontrol"], "Timed out")
    client = deployment.start(deployment.table())
    future = client.submit(where)
    [node] = wait_for(grid.busy, "a launch")
    assert future.cancel()
    wait_for(lambda: not client.status().nodes, "the launch to be withdrawn")
    grid.start(session := grid.session(node))
    wait_for(lambda: not grid.busy(), "the task to end")
    assert (session.starts, session.failures) == (1, 0) and not client.nodes()


def test_a_requeued_task_is_refused_and_its_work_runs_elsewhere(deployment, gate):
    client, grid = deployment.start(deployment.table(), apart=True), deployment.bed.grid
    future = client.submit(gate.hold, "done")
    [(_, node, _)] = gate.wait_for(1)
    deployment.manager.kill()  # Or it would close the session before the second start.
    session, grid.grace_s = grid.session(node), 0
    grid.suspend(session)
    wait_for(lambda: session.instance is None, "the grace period to end")
    grid.start(session)
    wait_for(lambda: not grid.busy(), "the second start to end")
    assert (session.starts, session.failures) == (2, 0)
    deployment.start_manager()
    assert gate.wait_for(2)[1][1] != node
    gate.open()
    assert future.result() == "done"
    deployment.wait_until_empty()
    assert grid.open() == []


def test_an_aborted_launch_is_replaced_and_a_broken_connection_loses_no_work(deployment, gate):
    grid = deployment.bed.grid
    grid.stalled = True
    client = deployment.start(deployment.table())
    future = client.options(retries=0).submit(gate.hold, "done")
    [queued] = wait_for(grid.busy, "a launch")
    grid.stalled = False
    grid.abort(grid.session(queued), "The session was killed")
    [(_, node, _)] = gate.wait_for(1)
    assert node != queued

    grid.complain(grid.session(node), "Symphony is no longer available")
    wait_for(lambda: deployment.ids("draining") == {node}, "the drain")
    gate.open()
    assert future.result() == "done"
    deployment.wait_until_empty()


def test_no_node_inherits_the_password(deployment):
    local = '[[manager]]\nname = "here"\ncpu = 1\nlabels.on = "here"\n'
    table = deployment.table(plain=True).replace("\n", '\nlabels.on = "grid"\n', 1)
    client = deployment.start(local + table)
    for place in ("here", "grid"):
        task = client.options(labels={"on": place}).submit(os.getenv, PASSWORD_VARIABLE)
        assert task.result() is None
