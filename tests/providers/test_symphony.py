"""The Symphony provider and its service, against the fake."""

import asyncio
import json
import os
import re
import sys
import threading
from pathlib import Path

import msgspec
import psutil
import pytest
import uvloop
from support import PATIENCE_S, alive, start_script, wait_for

from ebbtide.providers import Launch, LaunchRefused, Site, Stage
from ebbtide.providers.symphony import SymphonyProvider, settings
from ebbtide.providers.symphony.settings import PASSWORD_VARIABLE, SymphonySettings
from providers import require
from providers.fake_symphony.grid import PASSWORD, USER
from providers.symphony_bed import SymphonyBed

NODE, OTHER = "grid-abc-1", "grid-abc-2"
# Says how it was started, then waits. It exits with 0 on SIGTERM, unless it is stubborn.
STAND_IN = """
import json, os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in sys.argv else lambda *_: os._exit(0))
with open(sys.argv[1] + ".new", "w") as file:
    json.dump({"pid": os.getpid(), "argv": sys.argv[2:], "env": dict(os.environ)}, file)
os.rename(sys.argv[1] + ".new", sys.argv[1])
while True:
    signal.pause()
"""


class Driver:
    """A provider on an event loop of its own, called as if it blocked."""

    def __init__(self, folder, owner="grid-abc", **overrides):
        self.folder = folder
        table = {"application": "ebbtide", "user": USER, "journal": folder / "journal"}
        self.provider = SymphonyProvider(SymphonySettings(**table | overrides), Site(owner, 1))
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()

    def begin(self, call):
        return asyncio.run_coroutine_threadsafe(call, self.loop)

    def do(self, call):
        return self.begin(call).result(PATIENCE_S)

    def order(self, node, *args, command=None):
        command = command or [sys.executable, "-c", STAND_IN, str(self.folder / node), *args]
        return Launch(node, command, {"EBBTIDE_TOKEN": f"token of {node}"})

    def launch(self, node, *args, command=None):
        self.do(self.provider.launch(self.order(node, *args, command=command)))

    def started(self, node):
        wait_for((self.folder / node).exists, f"{node} to start")
        return json.loads((self.folder / node).read_text())

    def list(self):
        return self.do(self.provider.list())

    def stop(self, node):
        self.do(self.provider.stop(node))

    def reason(self, node, stage=Stage.ENDED):
        wait_for(lambda: self.list()[node].stage is stage, f"{node} to be {stage}")
        return self.list()[node].reason

    def close(self):
        if not self.loop.is_closed():
            self.do(self.provider.close())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join()
            self.loop.close()


def client_of(pid=None):
    (child,) = (c for c in psutil.Process(pid).children() if "client.py" in "".join(c.cmdline()))
    return child


@pytest.fixture
def bed(tmp_path, monkeypatch):
    require(SymphonyBed)
    bed = SymphonyBed(tmp_path)
    for name, value in bed.env.items():
        monkeypatch.setenv(name, value)
    settings.take_password_from_environment.cache_clear()
    yield bed
    bed.close()
    settings.take_password_from_environment.cache_clear()


@pytest.fixture
def grid(bed):
    return bed.grid


@pytest.fixture
def drive(bed, tmp_path):
    drivers = []

    def drive(**options):
        drivers.append(Driver(tmp_path, **options))
        return drivers[-1]

    yield drive
    for driver in drivers:
        driver.close()


def test_each_node_has_a_session_and_stopping_one_spares_the_other(grid, drive):
    driver = drive()
    for node in (NODE, OTHER, NODE):
        driver.launch(node)
    pids = [driver.started(node)["pid"] for node in (NODE, OTHER)]
    assert grid.open() == [NODE, OTHER]
    grid.logged_on = False  # Its own sessions need no soamcontrol.
    for node in (NODE, NODE, "grid-abc-9"):
        driver.stop(node)
    wait_for(lambda: not alive(pids[0]))
    assert grid.open() == list(driver.list()) == [OTHER] and alive(pids[1])
    assert "soamapi" not in sys.modules


def test_text_stays_text_and_secrets_stay_hidden(grid, drive, tmp_path, capfd):
    driver, text = drive(), "$(touch x); `y` \"'\\\n\u00e9\U0001f30a"
    assert PASSWORD_VARIABLE not in os.environ  # The head's local nodes would inherit it.
    driver.launch(NODE, text)
    node, child = driver.started(NODE), client_of()
    assert node["argv"] == [text] and node["env"]["EBBTIDE_TOKEN"] == f"token of {NODE}"
    journal = [(f.name, f.read_text()) for f in (tmp_path / "journal/ebbtide").iterdir()]
    assert journal == [(f"{NODE}.101", "")]
    public = str([child.cmdline(), child.environ(), driver.list(), capfd.readouterr()])
    assert "token of" not in public
    assert "s3cret" not in public + str(node) + grid.session(NODE).task


def test_a_queued_task_is_withdrawn(grid, drive):
    grid.stalled, driver = True, drive()
    driver.launch(NODE)
    assert grid.busy() == list(driver.list()) == [NODE]
    driver.stop(NODE)
    assert grid.busy() == grid.open() == list(driver.list()) == []


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (
            [sys.executable, "-c", "import sys; sys.exit('first\\nno head\\n')"],
            "code 1 .*: no head",
        ),
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], "killed by signal 9"),
        (["/no/such/pyth\u00f6n"], "could not be started .*/no/such/pyth"),
    ],
)
def test_a_node_that_fails_says_why_and_is_not_rerun(grid, drive, command, reason):
    grid.type["taskRetryLimit"], driver = "3", drive()
    driver.launch(NODE, command=command)
    assert re.search(reason, driver.reason(NODE))
    assert grid.session(NODE).starts == 1
    driver.stop(NODE)
    assert grid.open() == list(driver.list()) == []


def test_output_with_no_line_break_is_not_held_whole(grid, drive):
    driver = drive()
    driver.launch(NODE, command=[sys.executable, "-c", "exit('#' * 20_000 + 'the end')"])
    assert driver.reason(NODE).endswith("#the end")


def test_a_response_may_come_before_the_submission_returns(grid, drive):
    grid.after_send = lambda session: wait_for(lambda: session.task is None)
    driver, hint = drive(), threading.Event()
    driver.do(driver.provider.watch(hint.set))
    driver.launch(NODE, command=[sys.executable, "-c", ""])
    assert "exited with code 0" in driver.reason(NODE) and hint.is_set()


def test_an_interrupt_arrives_as_sigterm(grid, drive):
    driver = drive()
    driver.launch(NODE)
    driver.started(NODE)
    grid.suspend(grid.session(NODE))
    assert re.search("code 0 .* after Symphony interrupted it", driver.reason(NODE))


def test_a_node_ends_with_its_service_instance(grid, drive):
    driver = drive()
    driver.launch(NODE, "stubborn")
    pid = driver.started(NODE)["pid"]
    grid.session(NODE).instance.kill()
    assert driver.reason(NODE) == "The task failed: the service instance exited"
    wait_for(lambda: not alive(pid))


def test_an_error_on_a_session_drains_that_node_alone(grid, drive):
    driver = drive()
    for node in (NODE, OTHER):
        driver.launch(node)
    grid.abort(grid.session(NODE), "The session was aborted")
    assert driver.reason(NODE, Stage.LEAVING) == "The session was aborted"
    assert driver.list()[OTHER].stage is not Stage.LEAVING
    driver.stop(NODE)  # Neither way of ending it works now.
    assert list(driver.list()) == [OTHER]


@pytest.mark.parametrize("request_", ["connect", "create", "send"])
def test_a_refusal_leaves_nothing(grid, drive, request_):
    grid.rejections, driver = {request_: "Not today"}, drive()
    with pytest.raises(LaunchRefused, match="Not today"):
        driver.launch(NODE)
    assert grid.open() == list(driver.list()) == []
    grid.rejections = {}
    driver.launch(NODE)
    assert grid.busy() == [NODE]


def test_a_send_that_cannot_be_undone_is_no_refusal(grid, drive):
    grid.rejections = dict.fromkeys(["send", "destroy", "disconnect"], "Timed out")
    driver = drive()
    with pytest.raises(ConnectionError, match="Timed out"):
        driver.launch(NODE)
    assert list(driver.list()) == [NODE]
    driver.stop(NODE)
    assert grid.open() == []


def test_a_launch_that_timed_out_is_not_doubled(grid, drive):
    answer, driver = threading.Event(), drive()
    grid.after_send = lambda _: answer.wait(PATIENCE_S)
    first = driver.begin(driver.provider.launch(driver.order(NODE)))
    wait_for(grid.busy)
    first.cancel()
    answer.set()
    driver.launch(NODE)
    assert grid.open() == [NODE]
    driver.stop(NODE)
    assert grid.open() == []


def test_the_client_may_crash(grid, drive):
    answer, driver = threading.Event(), drive()
    grid.after_send = lambda _: answer.wait(PATIENCE_S)
    launching = driver.begin(driver.provider.launch(driver.order(NODE)))
    pid = driver.started(NODE)["pid"]
    client_of().kill()
    with pytest.raises(ConnectionError, match="client was killed by SIGKILL"):
        launching.result(PATIENCE_S)
    answer.set()
    for node in (NODE, OTHER):
        driver.launch(node)
    assert grid.open() == sorted(driver.list()) == [NODE, OTHER] and alive(pid)
    driver.stop(NODE)
    assert grid.open() == [OTHER]


def test_a_successor_adopts_and_stops_only_its_own(grid, drive):
    first, stranger = drive(), drive(owner="grid-abc-1")
    first.launch(NODE)
    stranger.launch("grid-abc-1-1")
    pid = first.started(NODE)["pid"]
    first.close()
    second = drive()
    second.launch(NODE)
    assert list(second.list()) == [NODE] and len(grid.open()) == 2 and alive(pid)
    for node in (NODE, "grid-abc-1-1"):
        second.stop(node)
    assert grid.open() == list(stranger.list()) == ["grid-abc-1-1"] and not second.list()
    wait_for(lambda: not alive(pid))


@pytest.mark.parametrize("problem", ["Not logged on", "No such file"])
def test_a_session_that_cannot_be_killed_is_reported(grid, drive, caplog, monkeypatch, problem):
    grid.stalled, grid.logged_on, first = True, False, drive()
    first.launch(NODE)
    first.close()
    if problem == "No such file":
        monkeypatch.setenv("PATH", "/no/such/folder")
    second = drive()
    second.stop(NODE)
    assert "run `soamcontrol session kill ebbtide:101`" in caplog.text and problem in caplog.text
    assert not second.list()


@pytest.mark.parametrize("hung", [False, True])
def test_the_client_ends_with_a_killed_manager_and_the_node_does_not(grid, drive, tmp_path, hung):
    answer = threading.Event()
    grid.after_send = lambda _: hung and answer.wait(PATIENCE_S)
    source = f"""
        import pathlib, sys
        sys.path.append({str(Path(__file__).parents[1])!r})
        from providers.test_symphony import NODE, Driver
        Driver(pathlib.Path({str(tmp_path)!r})).launch(NODE)
    """
    with start_script(tmp_path, source) as manager:
        successor = drive()
        pid, child = successor.started(NODE)["pid"], client_of(manager.pid).pid
        manager.kill()
        wait_for(lambda: not alive(child))
    answer.set()
    wait_for(lambda: grid.session(NODE).client is None)
    assert grid.open() == list(successor.list()) == [NODE] and alive(pid)


def test_check_opens_a_session_and_closes_it(grid, drive, tmp_path, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, "the file comes first")
    (tmp_path / "password").write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    driver = drive(password_file=tmp_path / "password")
    driver.do(driver.provider.check())
    assert len(grid.sessions) == 1 and grid.open() == list(driver.list()) == []


@pytest.mark.parametrize(
    ("overrides", "env", "reason"),
    [
        ({}, {PASSWORD_VARIABLE: "wrong"}, "Authentication failed"),
        ({}, {PASSWORD_VARIABLE: ""}, f"set {PASSWORD_VARIABLE} or password_file"),
        ({}, {"PYTHONPATH": ""}, "cannot load soamapi .*No module named 'soamapi'.*client_python"),
        ({"application": "other"}, {}, "other is not registered"),
        ({"session_type": "Other"}, {}, "Other is not defined"),
        ({"client_python": "/no/such/python"}, {}, "cannot run client_python /no/such/python"),
        ({"client_python": "false"}, {}, "client exited with code 1 under false"),
        ({"password_file": Path("/no/such/file")}, {}, "cannot read password_file /no/such/file"),
        ({"password_file": Path(os.devnull)}, {}, "must hold the password"),
        ({"journal": Path(__file__)}, {}, "cannot make the journal"),
    ],
)
def test_a_bad_setup_is_named(grid, drive, monkeypatch, overrides, env, reason):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    driver = drive(**overrides)
    for call in (driver.provider.check, lambda: driver.provider.launch(driver.order(NODE))):
        with pytest.raises(LaunchRefused, match=reason):
            driver.do(call())
    assert grid.open() == []


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"password": "x"}, "unknown field `password`"),
        ({"user": " "}, "user must be one line"),
        ({"application": "a:1"}, "application cannot hold ':'"),
    ],
)
def test_bad_settings(table, reason):
    with pytest.raises(msgspec.ValidationError, match=reason):
        msgspec.convert({"application": "a", "user": "u"} | table, SymphonySettings)
