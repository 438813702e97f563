"""The interpreter's own tests of what any executor does, run against `Client`."""

import importlib
import os
import unittest

import pytest

import ebbtide

if "cpython" in os.environ.get("EBBTIDE_REQUIRE", "").split(","):
    importlib.import_module("test.test_concurrent_futures")
suite = pytest.importorskip(
    "test.test_concurrent_futures",
    reason="this Python was installed without test.test_concurrent_futures",
)


def part(name):
    """The suite was one module before it became a package, during Python 3.11."""
    if hasattr(suite, "__path__"):
        return importlib.import_module(f"{suite.__name__}.{name}")
    return suite


# Three tests write a script that takes its executor, by name, from concurrent.futures.
SCRIPT_PRELUDE = """\
import concurrent.futures, ebbtide
concurrent.futures.make_client = lambda max_workers: ebbtide.Client()
"""


@pytest.fixture(scope="module")
def cluster():
    with ebbtide.LocalCluster(1, cpu=OnClient.worker_count) as cluster:
        yield cluster


class OnClient(unittest.TestCase):
    worker_count = 5

    @pytest.fixture(autouse=True)
    def connect(self, cluster):
        def make_client(max_workers):
            return cluster.client()

        self.executor_type = make_client
        with cluster.client() as self.executor:
            yield


class TestExecutor(part("executor").ExecutorTest, OnClient):
    @unittest.skip("a Client has no max_workers: its size is the cluster's")
    def test_max_workers_negative(self): ...

    @unittest.skip("it waits 6 s")
    def test_map_timeout(self): ...


class TestWait(part("test_wait").WaitTests, OnClient):
    pass


class TestAsCompleted(part("test_as_completed").AsCompletedTests, OnClient):
    pass


class TestShutdown(part("test_shutdown").ExecutorShutdownTest, OnClient):
    @pytest.fixture(autouse=True)
    def scripts_find_the_client(self, monkeypatch):
        module = part("test_shutdown")
        run = module.assert_python_ok
        monkeypatch.setattr(
            module, "assert_python_ok", lambda flag, script: run(flag, SCRIPT_PRELUDE + script)
        )

    @pytest.mark.xfail(reason="it expects a call to have started, and all may still be cancellable")
    def test_cancel_futures(self):
        super().test_cancel_futures()
