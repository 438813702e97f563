"""`ebbtide simulate`, on traces small enough to work out by hand."""

import gzip
import json
import random
import subprocess
import sys
import time

import pytest
from support import Counter, wait_for

from ebbtide.model.errors import ConfigError
from ebbtide.simulation.replay import baselines, batch, traces

CONFIG = """
[[manager]]
name = "small"
cpu = 4
memory = "8GiB"
max_nodes = 10
idle_timeout = 60
cost = 2
"""
WORK = "arrival,duration,cpu,memory\n0,3600,4,1GiB\n0,3600,2,1GiB\n0,3600,2,\n"


def swf(*jobs):
    rows = [
        f"{n} {at} 0 {run} {size} -1 -1 {size} {asked}"
        for n, (at, run, size, asked) in enumerate(jobs)
    ]
    return "; MaxProcs: 4\n" + "".join(row + " -1" * 9 + "\n" for row in rows)


def saved(folder, name, content):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def simulate(*words):
    command = [sys.executable, "-m", "ebbtide", "simulate", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command))


def waits(tmp_path, policy, *jobs):
    listed, processors = traces.read_swf(saved(tmp_path, "log.swf", swf(*jobs)))
    return [wait for _, wait in batch.replay(listed, processors, policy(processors)).waits]


@pytest.mark.parametrize("policy", [baselines.Easy, batch.Production])
def test_a_job_fills_a_gap_only_if_the_blocked_one_is_not_delayed(tmp_path, policy):
    jobs = (0, 1000, 3, 1000), (10, 100, 4, 100), (100, 2000, 1, 2000), (200, 500, 1, 500)
    assert waits(tmp_path, policy, *jobs) == [0, 990, 1000, 0]


def test_the_shortest_timeout_goes_first_but_age_catches_up(tmp_path):
    first, long = (0, 1000, 4, 1000), (10, 50, 4, 5000)
    assert waits(tmp_path, batch.Production, first, long, (20, 50, 4, 100)) == [0, 1040, 980]
    first = (0, 200_000, 4, 200_000)
    late = waits(tmp_path, batch.Production, first, long, (190_000, 50, 4, 100))
    assert late == [0, 199_990, 10_050]


def test_work_without_a_timeout_keeps_its_order(tmp_path):
    jobs = [(10 * n, run, 4, -1) for n, run in enumerate([1000, 500, 5, 50])]
    assert waits(tmp_path, batch.Production, *jobs) == [0, 990, 1480, 1475]


def test_queue_reads_a_gzipped_log_and_draws_it(tmp_path):
    log = saved(tmp_path, "log", gzip.compress(swf((0, 100, 4, 100), (0, 20, 4, 100)).encode()))
    result = simulate("queue", log, "--plot", tmp_path / "waits.png")
    assert (result["bounded_slowdown"], result["max_wait_s"]) == ((1 + 6) / 2, 100)
    assert (tmp_path / "waits.png").read_bytes().startswith(b"\x89PNG")


def test_packing_keeps_cpu_for_the_gpus_that_need_it(tmp_path):
    draw = random.Random(0)
    machines = [f"{draw.choice([16, 32, 96])}000,999999,{draw.choice([2, 8])}" for _ in range(60)]
    kinds = ["4000,1,1000", "2000,1,300", "3000,1,700", "12000,0,0", "8000,1,1000", "1000,1,450"]
    nodes = saved(tmp_path, "nodes", "\n".join(["cpu_milli,memory_mib,gpu", *machines]))
    pods = saved(tmp_path, "pods", "\n".join(["cpu_milli,num_gpu,gpu_milli", *kinds]))
    ours, best_fit = (
        simulate("packing", "--nodes", nodes, "--pods", pods, "--seeds", 3, "--policy", policy)
        for policy in ("default", "best-fit")
    )
    assert 50 < best_fit["allocated_percent"] < ours["allocated_percent"] <= 100


def test_scaling_pays_for_boot_work_and_idleness(tmp_path):
    config, trace = saved(tmp_path, "c.toml", CONFIG), saved(tmp_path, "t.csv", WORK + "0,5,64,\n")
    result = simulate("scaling", "--config", config, "--boot", 30, trace)
    assert (result["launches"], result["reruns"], result["unschedulable"]) == (2, 0, 1)
    assert result["lower_bound_node_hours"] == pytest.approx(2)
    assert 2 * 3630 <= 3600 * result["node_hours"] <= 2 * 3695
    assert result["cost"] == pytest.approx(2 * result["node_hours"])
    assert 30 <= result["max_wait_s"] <= 31


def test_what_a_head_recorded_can_be_replayed(tmp_path, standing):
    standing.head(None, "--record", record := tmp_path / "demand.csv")
    standing.node("--cpu", "2")
    with standing.client() as client:
        wait_for(lambda: client.status().nodes)
        assert client.options(cpu=2, memory="1MiB").submit(abs, -1).result() == 1
    wait_for(lambda: len(record.read_text().splitlines()) > 1)
    [row] = traces.read_work(record)
    assert (row.cpu, row.memory, row.kind) == (2, 2**20, "task")
    assert simulate("scaling", "--config", saved(tmp_path, "c", CONFIG), record)["launches"] == 1


def test_a_record_keeps_the_queue_and_what_spans_a_restart(tmp_path, standing):
    head = standing.head(None, "--record", record := tmp_path / "demand.csv")
    standing.node("--cpu", "1")
    with standing.client() as client:
        wait_for(lambda: client.nodes())
        actor = client.options(memory=5).actor(Counter)
        for future in [client.submit(time.sleep, 0.3) for _ in range(10)]:
            future.result()
        head.terminate()
        head.wait()
        standing.head(None, "--record", record)
        assert actor.add(1).result() == 1
        client.kill(actor)
        wait_for(lambda: record.read_text().count("actor") == 2)
    tasks = [row for row in traces.read_work(record) if row.kind == "task"]
    assert len(tasks) > 1 and sum(row.duration for row in tasks) >= 2.9
    assert tasks[1].arrival < tasks[0].arrival + tasks[0].duration, "it had been waiting"


@pytest.mark.parametrize(
    "content",
    [
        WORK.replace("\n", "\r\n"),
        "\ufeff" + WORK,
        WORK.replace(",", ";"),
        WORK.replace(",", "\t"),
        WORK.replace("arrival,duration,cpu", "Arrival, DURATION ,CPU"),
        "\n" + WORK.replace("\n", "\n,,,\n\n"),
        WORK.replace("\n", ",\n"),
        gzip.compress(WORK.encode(), mtime=0),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    rows = traces.read_work(saved(tmp_path, "t.csv", content))
    assert [(row.cpu, row.memory) for row in rows] == [(4, 2**30), (2, 2**30), (2, 0)]


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (traces.read_work, WORK + "\n1,soon,1,\n", "line 6: .*duration"),
        (traces.read_work, WORK + "1,-5,1,\n", "line 5: .*duration"),
        (traces.read_work, WORK + "1,nan,1,\n", "line 5: .*duration"),
        (traces.read_work, WORK + "1,5\n", "line 5: expected 4 fields"),
        (traces.read_work, WORK + "1,5,1,lots\n", "line 5: .*lots"),
        (traces.read_work, WORK.replace(",", "|"), "needs one 'arrival'"),
        (traces.read_work, "arrival,duration\n", "no rows"),
        (traces.read_work, gzip.compress(WORK.encode(), mtime=0)[:-9], "cannot be read"),
        (traces.read_swf, swf((0, 1, 1, 1)) + "2 0 0\n", "line 3: expected 18"),
        (traces.read_swf, swf((0, "long", 1, 1)), "line 2: .*long"),
    ],
)
def test_a_malformed_trace_is_refused_with_the_place(tmp_path, read, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(saved(tmp_path, "trace", content))
