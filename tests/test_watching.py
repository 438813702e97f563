"""`status`, `top` and `why`, and how things show in Jupyter."""

import contextlib
import fcntl
import json
import os
import pty
import re
import signal
import subprocess
import termios

import pytest
from conftest import Standing
from IPython.core.formatters import DisplayFormatter
from support import Counter, echo, wait_for

import ebbtide

pytestmark = pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")

ODD = "\x1b]0;x\x07\x9b2J\x7f\u202e[red]<b>"
SHAPES = 30


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A node held by an actor, with much else waiting, and odd names wherever they can go."""
    cluster = Standing(tmp_path_factory.mktemp("busy"))
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [process.communicate() for process in cluster.processes])
        stack.callback(cluster.kill)
        cluster.head()
        cluster.node("--cpu", "1", "--label", f"rack={ODD}", "--listen", "127.0.0.1:0")
        client = cluster.user = cluster.client()
        stack.callback(client.shutdown, cancel_futures=True)
        [cluster.joined] = wait_for(client.nodes)
        cluster.actor = client.options(name=f"keeper{ODD}", cpu=1).actor(Counter)
        cluster.actor.add(1).result()
        cluster.group = client.group([{"gpu": 1}])
        cluster.job = client.options(gpu=2).jobs.submit(["echo", ODD, "x" * 500], folder=None)
        for number in range(SHAPES):
            client.options(cpu=2 + number).submit(echo, 1)
        wait_for(lambda: client.overview().counts["waiting"] == SHAPES + 2)
        yield cluster


def output(cluster, *args, **options):
    done = cluster.run(*args, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("command", ["status", "top", "why", "job list"])
def test_listings_fit_80_columns_and_spell_out_control_codes(busy, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    text = output(busy, *command.split())
    assert all(len(line) <= 80 and line.isprintable() for line in text.split("\n"))
    assert r"\x1b" in text and busy.job.id in text
    raw = output(busy, *command.split(), "--json")
    assert json.loads(raw) and raw.replace("\n", "").isprintable()


def test_json_keeps_names_whole(busy):
    assert json.loads(output(busy, "status", "--json"))["nodes"][0]["labels"] == {"rack": ODD}


@pytest.mark.parametrize("command", ["status", "top", "why"])
def test_long_lists_are_cut_and_counted(busy, command):
    text = output(busy, command, "--rows", "5", "--match", "no such node")
    assert f"and {SHAPES + 2 - 5} more" in text and "No nodes." in text


def test_why_has_all_that_waits_and_what_holds_each_node(busy):
    found = json.loads(output(busy, "why", "--json", "--rows", "100"))
    assert found["counts"] == {"waiting": len(found["waiting"]), "nodes": 1}
    assert all("nothing can fit" in work["reason"] for work in found["waiting"])
    assert found["held_up"] == [] and "is not movable" in found["nodes"][0]["reason"]


def test_why_of_one_thing(busy):
    for name, kind, reason in [
        (busy.joined.id, "node", "is in use"),
        (f"keeper{ODD}", "actor", f"running on {busy.joined.id}"),
        (busy.group.id, "group", "1 GPU"),
        (busy.job.id, "job", "2 GPU"),
    ]:
        found = json.loads(output(busy, "why", name, "--json"))
        assert found["kind"] == kind and reason in found["reason"]
    reader = busy.create_token("reader", "read-only")
    assert "is not movable" in output(busy, "why", busy.actor._id, token=reader)
    missing = busy.run("why", "job-\x1b", token=reader)
    assert missing.returncode == 1 and r"job or virtual cluster 'job-\x1b'" in missing.stderr


def test_why_says_that_launches_fail(standing):
    standing.head('[[manager]]\nname = "batch"\nmin_nodes = 1\npython = "/no/such/python"')
    [held] = wait_for(lambda: json.loads(output(standing, "why", "--json"))["held_up"])
    assert held["id"] == "batch" and "/no/such/python" in held["reason"]


def test_top_is_live_outlasts_a_silent_head_and_restores_the_terminal(busy):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    fcntl.fcntl(ours, fcntl.F_SETFL, os.O_NONBLOCK)
    env = {"EBBTIDE_ADDRESS": busy.address, "TERM": "xterm", "STANDING": str(busy.folder)}
    command = busy.command("top", "--interval", "0.1")
    top = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    seen = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(ours, 1 << 20))
        return text.encode() in seen

    wait_for(lambda: shows("Latest changes"))  # The last listing, so all of them fit.
    assert shows("1 actor,") and re.search(rb"and \d+ more", seen)
    with stopped(busy.processes[0]):
        wait_for(lambda: shows("The head has not answered"))
    second = busy.user.actor(Counter)
    wait_for(lambda: shows("2 actors,"))
    busy.user.kill(second)
    top.send_signal(signal.SIGINT)
    wait_for(lambda: shows("\x1b[?1049l"))
    assert top.wait() == 0 and b"\x07" not in seen
    os.close(ours), os.close(theirs)


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def html(thing):
    """IPython shows an error in place of the HTML, so that is a missing key here."""
    return DisplayFormatter().format(thing)[0]["text/html"]


def test_jupyter_shows_names_as_text_and_no_token(busy):
    page = html(busy.user.options(labels={"rack": "<script>"}))
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert "nothing can fit" in page and f"and {SHAPES + 2 - 10} more" in page
    assert ebbtide.model.credentials.Token.parse(busy.token).secret not in page
    with busy.user.group([{"<i>": 1}]) as group:
        assert "<i>" not in html(group) and "&lt;i&gt; 1" in html(group)


def test_jupyter_does_not_wait_for_a_silent_head(busy):
    with stopped(busy.processes[0]):
        assert "has not answered" in html(busy.user)
        assert "has not answered" in html(busy.group)


def test_jupyter_shows_things_open_and_closed(start):
    cluster, client = start(1, cpu=2)
    group, removed = client.group([{"cpu": 1}]), client.group([{"cpu": 1}])
    assert group.wait()
    removed.remove()
    assert group.nodes[0] in html(group) and "has been removed" in html(removed)
    assert "ready" in html(cluster) and cluster.token not in html(cluster)
    assert "cpu 1" in client.submit(lambda given: given._repr_html_(), group).result()
    cluster.close()
    assert "Closed." in html(cluster) and "Closed." in html(client) and group.id in html(group)
