"""Metrics, probes and logs, as an operator's tools see them."""

import contextlib
import http.client
import json
import logging
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE_S, Counter, wait_for
from testbeds import postgres

from ebbtide.api import logs, metrics, monitor
from ebbtide.model.nodes import NodeState
from ebbtide.model.overview import Tally

ROOT = Path(__file__).parent.parent
PRICED = """
[[manager]]
name = "priced"
cpu = 1
min_nodes = 1
cost = 3600

[[manager]]
name = "broken"
cpu = 1
min_nodes = 1
python = "/no/such/python"
"""


class Watched:
    """A head with `--metrics`."""

    def __init__(self, standing, *args, state="state", **env):
        ports = "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"
        self.process = standing.spawn("head", *ports, *args, state=state, **env)
        self.port = int(re.search(r":(\d+)/metrics", self.process.stderr.readline())[1])
        self.greeting = self.process.stderr.readline()
        if found := re.search("listening on (.*?);", self.greeting):
            standing.address = found[1]
            standing.token = (standing.folder / state / "token").read_text()
            wait_for(lambda: self.status("/readyz") == 200, "the head to be ready")

    def get(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        with contextlib.closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def status(self, path):
        return self.get(path)[0]

    def families(self):
        return list(text_string_to_metric_families(self.get("/metrics")[1]))

    def value(self, name, **labels):
        [family] = [f for f in self.families() if f.name == f"ebbtide_{name}"]
        return sum(s.value for s in family.samples if labels.items() <= s.labels.items())


@pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")
def test_metrics_follow_the_cluster(standing, gate):
    (config := standing.folder / "head.toml").write_text(PRICED)
    head = Watched(standing, "--config", config)
    wait_for(lambda: head.value("idle_nodes", type="priced", virtual_cluster="default") == 1)
    wait_for(lambda: head.value("manager_failing", type="broken"), "the failure to show")
    assert head.value("manager_failing", type="priced") == 0
    wait_for(lambda: head.value("idle_cost") > 0, "idle time to cost something")
    with standing.client() as client:
        calls = [client.submit(gate.hold, n) for n in range(3)]
        [(_, node, _)] = gate.wait_for(1)
        client.actor(Counter).add(1).result()
        unfit = client.options(cpu=64).submit(abs, 1)
        wait_for(lambda: head.value("infeasible_requests") == 1, "the request to be judged")
        wait_for(lambda: head.value("wanted_cpus") == 2, "two calls to wait")
        assert head.value("used_cpus") == head.value("cpus", state="ready") == 1
        assert [head.value(name) for name in ("clients", "actors", "leases")] == [1, 1, 2]
        assert head.value("idle_nodes") == 0 and node not in head.get("/metrics")[1]
        client.cancel(unfit)
        gate.open()
        assert [call.result() for call in calls] == [0, 1, 2]
        client.drain(node, deadline=0).result()
    assert head.value("node_transitions", state="draining") >= 1
    assert head.value("idle_cost") < head.value("cost") <= head.value("node_seconds")


def test_the_manual_has_every_metric_and_no_other(standing):
    suffixes = {"counter": "_total", "gauge": ""}
    served = {f.name + suffixes[f.type] for f in Watched(standing).families()}
    written = re.findall(r"ebbtide_\w+", (ROOT / "docs/monitoring.md").read_text())
    assert set(written) == {name for name in served if name.startswith("ebbtide_")}


def nodes_by_labels(places):
    tallies = [Tally(kind, NodeState.READY, cluster, 1, 0, {}, {}) for kind, cluster in places]
    [family] = [f for f in metrics.of_nodes(tallies) if f.name == "ebbtide_nodes"]
    return {(s.labels["type"], s.labels["virtual_cluster"]): s.value for s in family.samples}


def test_labels_are_bounded_and_sums_stay_right():
    found = nodes_by_labels((f"type-{n}", None) for n in range(5000))
    assert len(found) == metrics.MAX_PAIRS + 1 and sum(found.values()) == 5000


def test_a_jobs_nodes_count_under_its_parent(standing):
    (config := standing.folder / "head.toml").write_text('[[manager]]\nname = "own"\ncpu = 1')
    head = Watched(standing, "--config", config)
    with standing.client() as client:
        job = client.jobs.submit(["sleep", "600"], folder=None, nodes={"own": 1})
        wait_for(lambda: any(node.virtual_cluster for node in client.nodes()), "the job's node")
        assert head.value("nodes", virtual_cluster="default") == head.value("unfinished_jobs") == 1
        assert job.id not in head.get("/metrics")[1]
    assert nodes_by_labels([("a", "risk"), ("a", "risk/job-1")]) == {("a", "risk"): 2}


def test_a_stuck_head_fails_its_probes_until_it_recovers(standing):
    head = Watched(standing)
    with contextlib.closing(sqlite3.connect(standing.folder / "state/state.sqlite")) as store:
        store.execute("BEGIN EXCLUSIVE")  # The head's loop blocks at its next look at the store.
        wait_for(lambda: head.get("/healthz") == (503, "stuck: no answer within 2 s\n"))
    assert [head.status(path) for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3


def test_a_standby_is_alive_and_is_ready_once_it_leads(standing):
    if not postgres.programs():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    with postgres.server() as url:
        leader = Watched(standing, EBBTIDE_STORE=url)
        standby = Watched(standing, state="other", EBBTIDE_STORE=url)
        assert "standing by" in standby.greeting
        assert (standby.status("/healthz"), standby.status("/readyz")) == (200, 503)
        assert (leader.value("head_leading"), standby.value("head_leading")) == (1, 0)
        leader.process.terminate()
        assert leader.process.wait(PATIENCE_S) == 0
        wait_for(lambda: standby.status("/readyz") == 200, "the standby to lead")
        assert (standby.value("head_leading"), standby.value("head_epoch")) == (1, 2)
        standing.kill()


def test_idle_connections_do_not_shut_probes_out(standing):
    head = Watched(standing)
    with contextlib.ExitStack() as stack:
        oldest, *_ = [
            stack.enter_context(socket.create_connection(("127.0.0.1", head.port)))
            for _ in range(2 * monitor.MAX_CONNECTIONS)
        ]
        assert head.status("/healthz") == 200 and head.status("/other") == 404
        oldest.setblocking(False)
        assert oldest.recv(1) == b""


def test_the_shipped_probes_are_answered(standing):
    _, deployed = yaml.safe_load_all((ROOT / "deploy/kubernetes/head.yaml").read_text())
    [container] = deployed["spec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    head = Watched(standing)
    for probe in container["readinessProbe"], container["livenessProbe"]:
        assert f"--metrics=0.0.0.0:{ports[probe['httpGet']['port']]}" in container["args"]
        assert head.status(probe["httpGet"]["path"]) == 200
        assert probe["timeoutSeconds"] > monitor.STUCK_S


def test_a_missing_extra_is_named(tmp_path):
    code = "import sys, ebbtide.cli; sys.modules['prometheus_client'] = None; ebbtide.cli.main()"
    command = [sys.executable, "-c", code, "head", "--metrics", "127.0.0.1:0"]
    done = subprocess.run([*command, "--state-dir", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and "metrics extra" in done.stderr


def test_every_line_of_every_daemon_is_json(standing):
    standing.env = {"EBBTIDE_LOG_FORMAT": "json"}
    head, node = standing.head(), standing.node("--cpu", "1")
    (config := standing.folder / "manager.toml").write_text(
        '[[manager]]\nname = "apart"\ncpu = 0.5'
    )
    manager = standing.spawn("manager", "--config", config, "--address", standing.address)
    with standing.client() as client:
        wait_for(lambda: client.nodes() and client.status().managers)
        in_task = "len(__import__('logging').getLogger().handlers)"
        assert client.submit(eval, in_task).result() == 0, "a task's own logging is left alone"
    for process, word in (manager, "managing"), (node, "serving"), (head, "is ready"):
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE_S) == 0
        records = [json.loads(line) for line in process.stderr]
        assert all(r.keys() == {"timestamp", "level", "logger", "message"} for r in records)
        assert any(word in r["message"] and r["level"] == "INFO" for r in records)


def test_the_last_error_is_a_record_and_the_level_hides_the_rest(standing):
    options = "--log-format", "json", "--log-level", "ERROR", "--metrics", "127.0.0.1:0"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        head = standing.spawn("head", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", *options)
        assert head.wait(PATIENCE_S) == 1
    [record] = map(json.loads, head.stderr)
    assert record["level"] == "ERROR" and "in use" in record["message"]


def test_text_stays_on_its_line_and_other_libraries_keep_their_debug_records(capsys):
    with logs.to_stderr("text", "debug"):
        logging.getLogger("ebbtide.test").debug("%s", "déjà\nvu\x1b[2J")
        logging.getLogger("library").debug("a request, with its secret")
        logging.getLogger("library").warning("a warning")
    lines = [line.split(" ", 2)[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == [r"déjà\nvu\x1b[2J", "a warning"]
