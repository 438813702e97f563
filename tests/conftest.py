import contextlib
import os
import subprocess
import sys

import psutil
import pytest
from hypothesis import settings
from support import Gate, wait_for

import ebbtide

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

    def spawn(self, *args):
        process = subprocess.Popen(self.command(*args), stderr=subprocess.PIPE, text=True)
        self.processes.append(process)
        return process

    def command(self, *args):
        return [sys.executable, "-m", "ebbtide", *args, "--state-dir", self.folder / "state"]

    def head(self, config=""):
        (self.folder / "head.toml").write_text(config)
        head = self.spawn("head", "--listen", "127.0.0.1:0", "--config", self.folder / "head.toml")
        self.address = head.stderr.readline().split("listening on ")[1].split(";")[0]
        self.token = (self.folder / "state/token").read_text()
        return head

    def node(self, *args):
        return self.spawn("node", "--address", self.address, *args)

    def run(self, *args):
        command = self.command(*args, "--address", self.address)
        return subprocess.run(command, capture_output=True, text=True)

    def client(self):
        return ebbtide.Client(self.address, token=self.token)


@pytest.fixture
def standing(tmp_path):
    cluster = Standing(tmp_path)
    yield cluster
    for process in cluster.processes:
        process.terminate()
        process.communicate()
