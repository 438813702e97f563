"""A standing head, and the `ebbtide` command."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import typer
from support import alive, echo, wait_for, where

import ebbtide
from ebbtide.api.config import HeadConfig
from ebbtide.cli.commands import app

MANAGER = '[[manager]]\nname = "batch"\nprovider = "local"\ncpu = 1\nmax_nodes = 2\n'


def test_head_node_status_and_drain(standing, gate):
    standing.head()
    node = standing.node("--cpu", "1", "--label", "rack=[b]", "--listen", "127.0.0.1:0")
    with standing.client() as client:
        [joined] = wait_for(client.nodes)
        futures = [client.submit(gate.hold, n) for n in range(2)]
        gate.wait_for(1)
        client.why(futures[1])
        text = standing.run("status").stdout
        assert joined.id in text and "rack=[b]" in text and "waiting for 1 CPU" in text
        assert json.loads(standing.run("status", "--json").stdout)["nodes"][0]["pid"] == node.pid
        gate.open()
        assert [future.result() for future in futures] == [0, 1]
        assert "interrupted: 0" in standing.run("drain", joined.id).stdout
        assert node.wait() == 0
        missing = standing.run("drain", joined.id)
        assert (missing.returncode, missing.stderr) == (
            1,
            f"ebbtide: there is no node '{joined.id}'\n",
        )
    assert (standing.folder / "state/token").stat().st_mode & 0o077 == 0


def test_drain_says_what_it_waits_for_and_what_its_deadline_ended(standing):
    standing.head()
    standing.node("--cpu", "1")
    with standing.client() as client:
        [node] = wait_for(client.nodes)
        client.actor(list).copy().result()
        patient = standing.spawn("drain", node.id, "--address", standing.address)
        assert re.fullmatch("Waiting: actor list .* is not movable\n", patient.stderr.readline())
        report = json.loads(standing.run("drain", node.id, "--deadline", "0", "--json").stdout)
        assert (report["ended"], report["moved"], patient.wait()) == (1, 0, 0)


def test_status_counts_and_finds_nodes_of_another_version(standing):
    standing.head()
    standing.node("--cpu", "1")
    older = (
        "from ebbtide.model import version; version.__version__ = '0.0.7'; import ebbtide.__main__"
    )
    command = [sys.executable, "-c", older, "node", "--address", standing.address]
    env = {"STANDING": str(standing.folder)} | os.environ | {"EBBTIDE_TOKEN": standing.token}
    standing.processes.append(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True))
    with standing.client() as client:
        wait_for(lambda: len(client.nodes()) == 2)
        new, old = sorted(client.nodes(), key=lambda node: node.version == "0.0.7")
    assert "Nodes with another version: 1." in standing.run("status", "--rows", "1").stdout
    found = standing.run("status", "--match", "0.0.7").stdout
    assert old.id in found and new.id not in found


def test_unfit_work_is_warned_of_and_waits_for_a_node_that_fits(standing):
    standing.head(MANAGER)
    with standing.client() as client, pytest.warns(ebbtide.SchedulingWarning) as warned:
        patient = client.options(resources={"licence": 1}).submit(where)
        with pytest.raises(ebbtide.Unschedulable, match="the most on offer is 1 CPU"):
            client.options(cpu=8, fit_timeout=0.2).submit(where).result()
        assert "the most on offer is 0 licence" in str(warned[0].message)
        standing.node("--resource", "licence=1", "--type", "licensed")
        assert patient.result().startswith("licensed-")


def test_stopping_the_head_stops_its_nodes(standing):
    head = standing.head(MANAGER + "min_nodes = 2")
    client = standing.client()
    nodes = wait_for(lambda: len(found := client.nodes()) == 2 and found)
    head.send_signal(signal.SIGTERM)
    assert head.wait() == 0
    assert not any(alive(node.pid) for node in nodes)


def test_every_connection_proves_its_token(standing, monkeypatch):
    head = standing.head()
    node = standing.node("--listen", "127.0.0.1:0")
    with standing.client() as client:
        wait_for(client.nodes)
        for process in (head, node):
            connections = psutil.Process(process.pid).net_connections()
            [(host, port)] = [c.laddr for c in connections if c.status == "LISTEN"]
            assert host == "127.0.0.1"
            with pytest.raises(ebbtide.AuthError):
                ebbtide.Client(f"{host}:{port}", token="wrong")
            with socket.create_connection((host, port)) as sock, sock.makefile("rb") as replies:
                sock.sendall(b"ebbtide\n" + b"\xff" * 372)
                assert replies.read().endswith(bytes(36))
        assert client.submit(echo, 1).result() == 1
    monkeypatch.setenv("HOME", str(standing.folder))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    with pytest.raises(ebbtide.AuthError, match="EBBTIDE_TOKEN"):
        ebbtide.Client(standing.address)


def test_an_address_that_is_wrong_says_so():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ebbtide.ClusterUnavailable, match=r"cannot reach 127\.0\.0\.1"):
            ebbtide.Client(f"127.0.0.1:{unused.getsockname()[1]}", token="t")
    with pytest.raises(ValueError, match="HOST:PORT"):
        ebbtide.Client("127.0.0.1:port", token="t")


@pytest.mark.parametrize(
    ("patch", "theirs", "ours"),
    [
        ("messages.PROTOCOL = 99", "protocol 99", "ebbtide protocol"),
        ("handshake.sys = type('', (), {'version_info': (3, 99)})", "Python 3.99", "Python 3."),
    ],
)
def test_s32_version_mismatch(standing, tmp_path, patch, theirs, ours):
    python = tmp_path / "other-python"
    code = f"from ebbtide.model import messages; from ebbtide.wire import handshake; {patch}"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{code}; $3" "$4"\n')
    python.chmod(0o755)
    standing.head(MANAGER + f'python = "{python}"')
    client = standing.client()
    with pytest.warns(ebbtide.SchedulingWarning) as warned:
        future = client.submit(echo, 1)
        wait_for(lambda: len(warned))
        assert f"{theirs}, but the cluster has {ours}" in str(warned[0].message)
        assert theirs in client.why(future)
        assert future.cancel()
        client.shutdown()


def test_a_config_as_people_save_it(tmp_path):
    path = tmp_path / "head.toml"
    path.write_bytes(b"\xef\xbb\xbf" + MANAGER.replace("\n", "\r\n\r\n").encode())
    assert HeadConfig.load(path).manager[0].max_nodes == 2


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (
            "max_node = 1",
            "unknown key 'max_node' in the manager 'batch': did you mean 'max_nodes'?",
        ),
        ("Min_Nodes = 1", "did you mean 'min_nodes'?"),
        ("[manager.slurm]", "a table for slurm, but its provider is 'local'"),
        ("[manager.locl]", "did you mean 'local'?"),
        ('[[manager]]\nname = "b"\nprovider = "slurn"', "did you mean 'slurm'?"),
        ('[[manager]]\nname = "b"\nprovider = "Slurm"\nslurm.partiton = "a"', "'partition'?"),
        ('[[manager]]\nname = "batch"', "the same name"),
        ("cost = -1", "`cost`"),
        ('memory = "lots"', "lots"),
        ("min_nodes = 5", "minimum of 5"),
        ("=", "line 6"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, extra, cause):
    (tmp_path / "bad.toml").write_text(MANAGER + extra)
    command = [sys.executable, "-m", "ebbtide", "head", "--config", tmp_path / "bad.toml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "bad.toml" in result.stderr and cause in result.stderr


def every_command(command=None, name="ebbtide"):
    command = command or typer.main.get_command(app)
    yield name, command
    for word, below in getattr(command, "commands", {}).items():
        yield from every_command(below, f"{name} {word}")


COMMANDS = dict(every_command())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_command_and_option(name):
    page = (Path(__file__).parent.parent / "docs/commands.md").read_text()
    sections = dict(re.findall(r"^#+ `?(.*?)`?\n(.*?)(?=^#|\Z)", page, re.S | re.M))
    command = COMMANDS[name]
    options = {o for p in command.params for o in (*p.opts, *p.secondary_opts) if o[0] == "-"}
    if name == "ebbtide" or not command.params:
        assert f"`{name} " in page
        text = sections["Commands"] + sections["Completion"]
    else:
        text = sections[name]
        options -= {"--address", "--state-dir"}
    assert options <= set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    command = COMMANDS[name]
    text = command.get_help(command.context_class(command, info_name=name, terminal_width=78))
    examples = text.partition("Examples:")[2].strip().splitlines()
    assert examples and max(map(len, text.splitlines())) <= 80
    for example in examples:
        words = shlex.split(example.removesuffix("--help"))
        size = max(n for n in range(1, 4) if " ".join(words[:n]) in COMMANDS and words[n - 1 :])
        assert example.strip().startswith(name)
        if not example.endswith("--help"):
            COMMANDS[" ".join(words[:size])].make_context(name, words[size:])


@pytest.mark.parametrize(
    ("line", "offered"),
    [("ebbtide wh", ["why"]), ("ebbtide job l", ["list", "logs"]), ("ebbtide top --j", ["--json"])],
)
def test_bash_completes(tmp_path, line, offered):
    script = f"""
        ebbtide --install-completion > /dev/null && source ~/.bashrc
        COMP_WORDS=({line}) COMP_CWORD={line.count(" ")}
        $(complete -p ebbtide | grep -o '_ebbtide\\w*') ebbtide; echo "${{COMPREPLY[@]}}"
    """
    env = {"HOME": tmp_path, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (offered, "")


def test_a_standing_node_loads_its_code_before_an_upgrade_can_replace_it(standing):
    standing.head(MANAGER)
    with standing.client() as client:
        assert client.submit(lambda: "ebbtide.api.nested" in sys.modules).result()
