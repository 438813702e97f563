"""Runs a workload as trials: a fresh process, with a time limit, for each system and round."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.processes import run_contained
from benchmarks.spec import Workload
from benchmarks.systems import CLUSTER_PEERS, SYSTEMS

ROOT = Path(__file__).parent.parent
LOG_TAIL_LINES = 25


class TrialFailed(Exception):
    pass


@dataclass
class Result:
    """By system: its samples (a number for each metric), or else why it failed."""

    workload: Workload
    samples: dict[str, list[list[float]]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def reason_to_skip(system: str) -> str | None:
    package = SYSTEMS[system].package
    if package and importlib.util.find_spec(package) is None:
        return f"{package} is not installed"
    # Ray probes public and cloud metadata addresses as it starts, and no setting stops all of it.
    interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    if system in CLUSTER_PEERS and interfaces != {"lo"}:
        return "it runs only with no route out, so use tests/testbeds/loopback.sh"
    return None


def run(workload: Workload, systems: Sequence[str], quick: bool) -> Result:
    """The two sides of a ratio take turns for several rounds, so that noise falls on both alike.

    The other systems are there for scale, and get one trial.
    """
    everyone = [system for system in systems if system in workload.systems]
    compared = {side for metric in workload.metrics for side in (metric.subject, metric.baseline)}
    rivals = [system for system in everyone if system in compared]
    others = [system for system in everyone if system not in compared]
    result = Result(workload)
    for system in rivals * (1 if quick else workload.rounds) + others:
        if system in result.failures:
            continue
        start = time.monotonic()
        try:
            samples = run_trial(workload, system, quick)
        except TrialFailed as error:
            result.samples.pop(system, None)
            result.failures[system] = str(error)
        else:
            result.samples.setdefault(system, []).extend(samples)
        outcome = "FAILED" if system in result.failures else "done"
        elapsed = time.monotonic() - start
        print(f"{workload.name} on {system}: {outcome} in {elapsed:.1f} s", file=sys.stderr)
    return result


def run_trial(workload: Workload, system: str, quick: bool) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        output, log = Path(scratch, "samples.json"), Path(scratch, "log")
        command = [sys.executable, "-m", workload.measure.__module__, workload.name, system]
        command += [str(output), "--quick"] if quick else [str(output)]
        # TMPDIR gathers what a system leaves behind. ebbtide's own variables would lead to
        # someone's cluster or store, or change the links that are measured.
        env = {name: text for name, text in os.environ.items() if not name.startswith("EBBTIDE_")}
        env["TMPDIR"] = scratch
        with log.open("a") as sink:
            streams = {"stdin": subprocess.DEVNULL, "stdout": sink, "stderr": sink}
            try:
                status = run_contained(command, workload.limit_s, cwd=ROOT, env=env, **streams)
                problem = f"exit status {status}" if status else None
            except TimeoutError as error:
                problem = str(error)
        if problem:
            tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
            raise TrialFailed("\n".join([problem, *tail]))
        return json.loads(output.read_text())
