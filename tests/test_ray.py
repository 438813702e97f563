"""Hosted Ray, against Ray itself. Whatever starts it runs only under testbeds/loopback.sh."""

import contextlib
import importlib.metadata
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import alive, all_free, start_script, wait_for

import ebbtide
import ebbtide.ray
from ebbtide.ray.demand import Ask, place

CPU = {"CPU": 1}
KEY = "node_group_a"  # Much like the names that Ray makes for placement groups.
PAGE = Path(__file__).parent.parent / "docs/ray.md"


@pytest.fixture(scope="module")
def ray():
    interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    if interfaces != {"lo"} or "RAY_START_HOOK" not in os.environ:
        reason = "Ray runs only under tests/testbeds/loopback.sh"
        if "ray" in os.environ.get("EBBTIDE_REQUIRE", "").split(","):
            pytest.fail(f"the ray tests must run here, but {reason}")
        pytest.skip(reason)
    return importlib.import_module("ray")


def running(hosted):
    return [node for node in hosted.nodes() if node.state == "running"]


def states(hosted):
    return sorted(node.state for node in hosted.nodes())


def raylet_of(node):
    wanted = f"--node_id={node.ray_id}"
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if wanted in process.cmdline():
                return process
    raise AssertionError(f"no raylet for {node}")


def holder(ray, folder):
    """A task that leaves a file for each start, and runs until there is one named `opened`."""

    @ray.remote(max_retries=0)
    def hold():
        Path(folder, f"start-{os.getpid()}-{time.time_ns()}").touch()
        while not Path(folder, "opened").exists():
            time.sleep(0.01)
        return ray.get_runtime_context().get_node_id()

    return hold


def starts(folder):
    return len(list(folder.glob("start-*")))


class TestOneCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, ray):
        with (
            ebbtide.LocalCluster(max_nodes=3, cpu=1, memory="2GiB", resources={KEY: 1}) as cluster,
            cluster.client() as client,
        ):
            yield client

    @pytest.fixture(scope="class")
    @classmethod
    def hosted(cls, ray, client):
        with ebbtide.ray.Cluster(client, memory="1GiB", resources={KEY: 1}) as hosted:
            hosted.connect()
            yield hosted
        assert not ray.is_initialized() and os.environ.get("RAY_AUTH_TOKEN") != hosted.token
        wait_for(lambda: all_free(client), "every lease to end")
        with pytest.raises(ebbtide.EbbtideError, match="closed"):
            hosted.scale(1)

    def test_demand_grows_both_clusters_and_a_shrink_cuts_off_nothing(
        self, ray, client, hosted, tmp_path
    ):
        hosted.adapt(maximum=3)
        hold = holder(ray, tmp_path)
        calls = [hold.remote() for _ in range(2)]
        wait_for(lambda: starts(tmp_path) == 2 and len(running(hosted)) == 2)
        assert len({node.node_id for node in hosted.nodes()}) == 2
        hosted.adapt(maximum=2)
        calls.append(hold.remote())
        wait_for(lambda: "at most 2 nodes" in hosted.why())

        hosted.scale(1)
        wait_for(lambda: states(hosted) == ["draining", "running"])
        assert "is draining" in hosted.why()
        leaver = next(node for node in hosted.nodes() if node.state == "draining")
        (tmp_path / "opened").touch()
        assert leaver.ray_id in ray.get(calls, timeout=30) and starts(tmp_path) == 3
        wait_for(lambda: states(hosted) == ["running"])
        wait_for(lambda: sum(node.total["cpu"] - node.free["cpu"] for node in client.nodes()) == 1)

    def test_a_node_has_the_size_of_its_lease(self, ray, hosted):
        hosted.scale(1)
        hosted.wait(1)
        sizes = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
        size = sizes[running(hosted)[0].ray_id]
        assert (size["CPU"], size[KEY]) == (1, 1)
        assert size["memory"] + size["object_store_memory"] == 2**30

    def test_a_task_is_told_of_its_own_threads_and_not_of_the_leases(self, ray, hosted):
        hosted.scale(1)
        names = ray.get(ray.remote(lambda: list(os.environ)).remote(), timeout=30)
        assert [name for name in names if name.endswith("_NUM_THREADS")] == ["OMP_NUM_THREADS"]

    def test_a_resource_of_its_own_counts_as_demand_and_a_groups_does_not(self, ray, hosted):
        hosted.scale(1)
        group = ray.util.placement_group([CPU])
        ray.get(group.ready(), timeout=30)
        call = ray.remote(num_cpus=0, resources={KEY: 2})(lambda: 0).remote()
        wait_for(lambda: f"'{KEY}': 2" in hosted.why())
        assert group.id.hex() not in hosted.why()
        ray.cancel(call)
        ray.util.remove_placement_group(group)

    def test_it_listens_on_loopback_and_wants_the_token(self, hosted):
        processes = psutil.Process().children(recursive=True)
        hosts = set()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                links = process.net_connections()
                hosts |= {link.laddr.ip for link in links if link.status == "LISTEN"}
                command = " ".join(process.cmdline())
                assert hosted.token not in command and "dashboard.py" not in command
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}

        def connect_with(token):
            command = [sys.executable, "-c", f"import ray; ray.init({hosted.address!r})"]
            env = os.environ | {"RAY_AUTH_TOKEN": token}
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

        assert "AuthenticationError" in connect_with("0" * 64).stderr

    def test_work_that_no_node_could_fit_starts_none_and_says_so(self, ray, hosted):
        hosted.scale(1)
        call = ray.remote(num_cpus=8)(lambda: 0).remote()
        wait_for(lambda: "a node has only" in hosted.why() and "at most" not in hosted.why())
        hosted.adapt(minimum=1, maximum=3)
        group = ray.util.placement_group([CPU] * 4, strategy="STRICT_SPREAD")
        wait_for(lambda: "at most 3 nodes" in hosted.why())
        ray.util.remove_placement_group(group)
        assert len(hosted.nodes()) == 1
        ray.cancel(call)

    def test_an_object_in_use_holds_its_node_and_an_idle_one_leaves(self, ray, client, hosted):
        hosted.scale(1)
        hosted.wait(1)
        large = ray.remote(max_retries=0)(lambda: bytes(10**6)).remote()
        ray.wait([large], fetch_local=False, timeout=30)
        hosted.adapt(maximum=1, idle_timeout=0)
        # Its demand shows only after several more steps, any of which could have drained the node.
        call = ray.remote(num_cpus=9)(lambda: 0).remote()
        wait_for(lambda: "'CPU': 9" in hosted.why())
        assert states(hosted) == ["running"] and ray.get(large) == bytes(10**6)
        ray.cancel(call)
        del large
        wait_for(lambda: not hosted.nodes() and all_free(client))

    def test_a_lost_node_is_replaced(self, ray, hosted):
        hosted.scale(1)
        hosted.wait(1)
        (lost,) = running(hosted)
        with pytest.warns(ebbtide.SchedulingWarning, match="was lost"):
            raylet_of(lost).kill()
            (new,) = wait_for(lambda: [node for node in running(hosted) if node != lost])
        assert hosted.nodes() == [new] and alive(raylet_of(new).pid)


def test_a_drained_node_drains_its_ray_node_and_a_lost_head_ends_all(
    ray, start, tmp_path, monkeypatch
):
    _, client = start(3, cpu=1)
    home, *others = (node.id for node in client.nodes())
    with client.options(node=home).group([{"cpu": 1}]) as filler:  # Keeps Ray nodes off the head's.
        assert filler.wait(30)
        with ebbtide.ray.Cluster(client, head={"node": home}) as hosted:
            hosted.scale(1)
            monkeypatch.setattr(socket, "gethostname", lambda: "another-machine")
            hosted.connect()
            assert len([node for node in ray.nodes() if "CPU" not in node["Resources"]]) == 2
            call = holder(ray, tmp_path).remote()
            (old,) = wait_for(lambda: starts(tmp_path) and running(hosted))

            drained = client.drain(old.node_id)
            wait_for(lambda: states(hosted) == ["draining", "running"])
            assert not drained.done() and running(hosted)[0].node_id in set(others) - {old.node_id}
            (tmp_path / "opened").touch()
            assert ray.get(call, timeout=30) == old.ray_id
            drained.result(30)
            ray.shutdown()

            children = psutil.Process().children(recursive=True)
            with pytest.warns(ebbtide.SchedulingWarning, match="head was lost"):
                next(child for child in children if child.name() == "gcs_server").kill()
                wait_for(lambda: not hosted.nodes())
            with pytest.raises(ebbtide.EbbtideError, match="head was lost"):
                hosted.wait(1)
    wait_for(lambda: all_free(client))


def test_nothing_outlives_an_owner_that_is_killed(ray, start, tmp_path):
    """The owner runs the manual's example first."""
    cluster, client = start(1, cpu=1)
    example = re.search("```py\n(.*?)```", PAGE.read_text(), re.S)[1]
    linger = """
    import subprocess, time
    ray.get(ray.remote(lambda: subprocess.Popen(["sleep", "600"]).pid).remote())
    print(flush=True)
    time.sleep(600)
    """
    env = os.environ | {"EBBTIDE_ADDRESS": cluster.address, "EBBTIDE_TOKEN": cluster.token}
    with start_script(tmp_path, example + linger, env=env) as owner:
        try:
            assert owner.stdout.readline() == "\n", owner.stderr.read()
            (fork_server,) = psutil.Process(client.nodes()[0].pid).children()
            hosted = fork_server.children(recursive=True)
            assert {"raylet", "gcs_server", "sleep"} <= {process.name() for process in hosted}
            folders = [Path(p.cmdline()[-1]) for p in hosted if p.name() == "sh"]
            assert len(folders) == 2 and all(f.stat().st_mode & 0o777 == 0o700 for f in folders)
        finally:
            owner.kill()
    wait_for(lambda: not any(alive(process.pid) for process in hosted) and all_free(client))
    assert not any(folder.exists() for folder in folders)


def test_a_node_that_cannot_be_placed_says_why(ray, start):
    _, client = start(1, cpu=1)
    with client.group([{"cpu": 1}]) as filler, ebbtide.ray.Cluster(client) as hosted:
        assert filler.wait(30)
        hosted.scale(1)
        wait_for(hosted.nodes)
        with pytest.raises(TimeoutError, match=r"has no lease.*1 CPU"):
            hosted.wait(1, timeout=0)
        hosted.scale(0)
        wait_for(lambda: not hosted.nodes())
        for bad in (lambda: hosted.scale(-1), lambda: hosted.adapt(minimum=2, maximum=1)):
            with pytest.raises(ValueError, match="at least"):
                bad()


def test_a_head_that_cannot_be_placed_leaves_nothing(client):
    with pytest.raises(ebbtide.Unschedulable, match="64 CPU"):
        ebbtide.ray.Cluster(client, head={"cpu": 64})
    with client.group([{"cpu": 2}]) as filler:
        assert filler.wait(30)
        with pytest.raises(TimeoutError, match=r"head did not start.*1 CPU"):
            ebbtide.ray.Cluster(client, head={"cpu": 1}, timeout=0.1)
    wait_for(lambda: all_free(client))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": 0.5}, "cpu must be a whole number"),
        ({"cpu": 0}, "cpu must be at least 1"),
        ({"gpu": 0.5}, "gpu must be a whole number"),
        ({"memory": "lots"}, "memory"),
        ({"timeout": -1}, "timeout"),
        ({"head": {"colour": 1}}, "colour"),
    ],
)
def test_bad_options(client, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ebbtide.ray.Cluster(client, **options)


def test_an_unsupported_or_missing_ray_is_named(client, monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    for version, message in ((lambda _: "2.6.1", "2.61, not 2.6.1"), (missing, "ray extra")):
        monkeypatch.setattr(importlib.metadata, "version", version)
        with pytest.raises(ImportError, match=message):
            ebbtide.ray.Cluster(client)


@pytest.mark.parametrize(
    ("ask", "rooms", "used", "unmet"),
    [
        (Ask([CPU], 3), [], {0, 1}, 0),
        (Ask([CPU], 3), [{"CPU": 0}, {"CPU": 2}], {1, 2}, 0),
        (Ask([CPU], 10**6), [], {0, 1, 2}, 10**6 - 6),
        (Ask([{"CPU": 0.1}], 20), [], {0}, 0),
        (Ask([{"GPU": 1}], 2), [], set(), 2),
        (Ask([{}], 5), [], set(), 0),
        (Ask([CPU] * 2, apart=True), [], {0, 1}, 0),
        (Ask([CPU] * 4, apart=True), [], set(), 1),
    ],
)
def test_demand_is_placed_on_at_most_three_nodes_of_two_cpus(ask, rooms, used, unmet):
    placement = place([ask], rooms, {"CPU": 2}, 3)
    assert (placement.used, sum(ask.copies for ask in placement.unmet)) == (used, unmet)
