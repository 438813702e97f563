"""The processes of a run: one on each host, replaced when it exits."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

import ebbtide
from chaos.network import Network

HEAD = "head"
NODES = ["node0", "node1", "node2"]
CLIENTS = ["client0", "client1", "client2"]
HOSTS = [HEAD, *NODES, *CLIENTS]
CPUS = 4  # Declared. Calls mostly sleep.
PATIENCE_S = 75  # A silent connection between a client and a node may take a minute to notice.
REPLACE_AFTER_S = 0.5  # Since the last start, so that one that fails at once does not spin.
CONFIG = """
heartbeat_timeout = 2
orphan_timeout = 8
client_timeout = 3
fit_timeout = 20
"""


class Stuck(Exception):
    pass


@dataclass
class Member:
    name: str
    process: psutil.Popen
    started_at: float
    killed: bool = False


class Cluster:
    def __init__(self, folder, journal, seed):
        self.folder, self.journal, self.seed = folder, journal, seed
        self.network = Network(HOSTS)
        self.address = f"{self.network.addresses[HEAD]}:7711"
        self.members = {}
        self.wanted = {HEAD}
        self.problems = []
        self._numbers = itertools.count()
        self._start_at = {}
        self._token_file = folder / "state" / "token"
        (folder / "head.toml").write_text(CONFIG)
        (folder / "logs").mkdir()
        self.wait_for(self._token_file.exists, "the head to start")
        self._token = self.wait_for(self._token_file.read_text, "the head's token")

    def connect(self):
        return ebbtide.Client(self.address, token=self._token)

    def _start(self, host):
        name = f"{host}-{self.seed}-{next(self._numbers)}"
        env = os.environ | {"TMPDIR": str(self.folder)}
        if host == HEAD:
            command = ["ebbtide", "head", "--listen", self.address, "--config", "head.toml"]
            command += ["--state-dir", self._token_file.parent]
        else:
            env |= {"EBBTIDE_ADDRESS": self.address, "EBBTIDE_TOKEN": self._token}
            node = ["ebbtide", "node", "--cpu", CPUS, "--gpu", 0, "--label", f"host={host}"]
            command = node if host in NODES else ["chaos.client", self.folder, name]
        with self._log(name).open("w") as log:
            process = psutil.Popen(
                self.network.on(host, sys.executable, "-u", "-m", *command),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                cwd=self.folder,
            )
        self.members[host] = Member(name, process, time.monotonic())
        self.journal.note("started", name=name, process=process.pid)

    def _log(self, name):
        return self.folder / "logs" / name

    def tend(self):
        for host, member in list(self.members.items()):
            if (code := member.process.poll()) is not None:
                del self.members[host]
                self._exited(host, member, code)
        for host in sorted(self.wanted - self.members.keys()):
            if time.monotonic() >= self._start_at.get(host, 0):
                self._start(host)

    def _exited(self, host, member, code):
        member.process.stdin.close()
        self._start_at[host] = member.started_at + REPLACE_AFTER_S
        log = self._log(member.name).read_text()
        self.journal.note(
            "exited", name=member.name, code=code, killed=member.killed, last=log[-200:]
        )
        # A node may give up or be dismissed. Nothing makes a head leave, or a client fail.
        unasked = host == HEAD and HEAD in self.wanted
        if "Traceback" in log or (not member.killed and host not in NODES and (code or unasked)):
            self.problems.append(f"{member.name} exited with {code}, and logged: {log[-2000:]}")

    def wait_for(self, condition, what):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise Stuck(f"gave up waiting for {what() if callable(what) else what}")
            self.tend()
            time.sleep(0.05)
        return value

    def family(self, host):
        """The host's process, and all that it started."""
        with contextlib.suppress(KeyError, psutil.NoSuchProcess):
            process = self.members[host].process
            return [process, *process.children(recursive=True)]
        return []

    def workers(self):
        """A node's only child is its fork server, whose children are the workers."""
        return [worker for host in NODES for worker in self.family(host)[2:]]

    def dismiss(self, hosts):
        """Ask these to finish in good order, and wait until they have."""
        self.wanted -= set(hosts)

        def left():
            return [self.members[host] for host in hosts if host in self.members]

        for member in left():
            if hosts == CLIENTS:
                member.process.stdin.close()
            else:
                member.process.terminate()
        try:
            self.wait_for(lambda: not left(), lambda: f"{[m.name for m in left()]} to exit")
        except Stuck:
            for member in left() if hosts == CLIENTS else ():
                member.process.send_signal(signal.SIGUSR1)  # Its stacks go to its log.
            raise
