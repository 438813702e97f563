"""Helpers that tasks use too, so this module imports nothing heavy."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import ebbtide

PATIENCE_S = 30


def wait_for(condition, what=None, patience_s=PATIENCE_S, every_s=0.005):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(every_s)
    return value


class Gate:
    """Holds tasks until it is opened, and records each start in a file."""

    def __init__(self, folder):
        self.log, self.opened = Path(folder, "starts"), Path(folder, "opened")
        self.log.touch()

    def note(self, name=None):
        with self.log.open("a") as log:
            log.write(f"{name} {ebbtide.context().node_id} {os.getpid()}\n")
        return name

    def hold(self, name=None):
        self.note(name)
        while not self.opened.exists():
            time.sleep(0.005)
        return name

    def crash(self, name=None):
        self.note(name)
        os.kill(os.getpid(), signal.SIGKILL)

    def open(self):
        self.opened.touch()

    @property
    def starts(self):
        return [line.split() for line in self.log.read_text().splitlines()]

    @property
    def names(self):
        return sorted(name for name, _, _ in self.starts)

    def wait_for(self, count):
        wait_for(lambda: len(self.starts) >= count, f"{count} starts")
        return self.starts


class Counter:
    def __init__(self, start=0):
        self.count = start

    def add(self, amount):
        self.count += amount
        return self.count

    def note(self, _):
        return self.add(1)

    def keep(self, state):
        self.state = state

    def make(self, factory):
        self.state = factory()

    def run(self, fn, *args):
        return fn(*args)

    def pid(self):
        return os.getpid()

    def node(self):
        return ebbtide.context().node_id


def echo(value):
    return value


def where(*_):
    return ebbtide.context().node_id


def alive(pid):
    import psutil

    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_free(client):
    return all(node.free == node.total for node in client.nodes())


def start_script(folder, source, *args, **options):
    script = Path(folder, "script.py")
    script.write_text(textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-u", script, *args], text=True, **pipes | options)


def run_script(folder, source, *args):
    process = start_script(folder, source, *args)
    out, err = process.communicate(timeout=2 * PATIENCE_S)
    assert (process.returncode, err) == (0, ""), err
    return out
