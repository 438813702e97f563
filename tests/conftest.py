import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
from hypothesis import settings
from support import Gate, wait_for

import ebbtide

# A shell starts background jobs with Ctrl-C ignored, and the scripts under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
for variable in ("EBBTIDE_ADDRESS", "EBBTIDE_TOKEN"):
    os.environ.pop(variable, None)


@pytest.fixture(scope="module", autouse=True)
def no_process_outlives_its_tests():
    yield
    wait_for(lambda: not psutil.Process().children(recursive=True), "every process to end")


@pytest.fixture(scope="module")
def shared_cluster():
    with ebbtide.LocalCluster(1, cpu=2) as cluster:
        yield cluster


@pytest.fixture
def client(shared_cluster, gate):
    """A fresh client, so fresh workers, on one node of two CPUs."""
    with shared_cluster.client() as client:
        yield client
        gate.open()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture
def start():
    """Starts a cluster that is closed after the test, and returns it with a client."""
    with contextlib.ExitStack() as stack:

        def start(*args, **options):
            cluster = stack.enter_context(ebbtide.LocalCluster(*args, **options))
            return cluster, cluster.client()

        yield start


class Standing:
    """A head and nodes that are started with the `ebbtide` command."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.address = "127.0.0.1:0"
        self.env = {}

    def command(self, *args, state="state"):
        folder = ("--state-dir", self.folder / state) if state else ()
        return [sys.executable, "-m", "ebbtide", *args, *folder]

    def spawn(self, *args, state="state", **env):
        command = self.command(*args, state=state)
        # First, since a process's environment cannot be read past a secret that it has scrubbed.
        env = {"STANDING": str(self.folder)} | os.environ | self.env | env
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)
        self.processes.append(process)
        return process

    def head(self, config=None, *args, state="state"):
        """Start a head or, on the same address and with the same config, its successor."""
        path = self.folder / "head.toml"
        if config is not None or not path.exists():
            path.write_text(config or "")
        head = self.spawn("head", "--listen", self.address, "--config", path, *args, state=state)
        self.address = head.stderr.readline().split("listening on ")[1].split(";")[0]
        self.token = (self.folder / state / "token").read_text()
        return head

    def node(self, *args, token=None, **env):
        env["EBBTIDE_TOKEN"] = token or self.token
        return self.spawn("node", "--address", self.address, *args, state=None, **env)

    def run(self, *args, token=None, cwd=None):
        env = os.environ | {"EBBTIDE_TOKEN": token or self.token, "EBBTIDE_ADDRESS": self.address}
        command = self.command(*args, state=None)
        return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd)

    def create_token(self, name, role="user", *args):
        return self.run("token", "create", name, "--role", role, *args).stdout.strip()

    def client(self, token=None, **options):
        return ebbtide.Client(self.address, token=token or self.token, **options)

    def kill(self):
        """All that it started, by its mark: the nodes of a killed head have lost their parent."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STANDING") == str(self.folder):
                    process.kill()


@pytest.fixture
def standing(tmp_path):
    cluster = Standing(tmp_path)
    yield cluster
    cluster.kill()
    for process in cluster.processes:
        assert "Traceback" not in process.communicate()[1]
