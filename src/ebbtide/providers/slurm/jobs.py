"""What squeue says of jobs, and what that means for their nodes."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from ebbtide.model.exits import describe_exit
from ebbtide.model.provision import Sighting, Stage

# The name is first, since other jobs' names can hold anything. A colon with no width cuts nothing.
FORMAT = "--Format=Name:|,JobID:|,State:|,exit_code:|,Partition:|,PreemptTime:|,Reason:"

_FINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_WAITING_STATES = {"CONFIGURING", "PENDING", "REQUEUED", "REQUEUE_FED"}
_HELD_STATES = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_HELD_REASONS = re.compile(r"JobHeld\w+|JobHoldMaxRequeue|DependencyNeverSatisfied|.*requeued.held")
# Limits on a single job, which no other job's end can clear. InvalidAccount is left out: sbatch
# refuses a bad account, and some releases show that reason for a while on jobs that then run.
_UNFIT_REASONS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|MaxMemPerLimit|InvalidQOS"
    r"|(Account|QOS)NotAllowed|(Assoc|QOS)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+"
)
_LIVELIEST_FIRST = (Stage.RUNNING, Stage.QUEUED, Stage.BLOCKED, Stage.LEAVING, Stage.ENDED)


class Job(NamedTuple):
    name: str
    id: str
    state: str
    exit_code: str
    partition: str
    preempted_at: str
    reason: str

    @property
    def stage(self) -> Stage:
        if self.state in _FINAL_STATES:
            return Stage.ENDED
        if self.state in _HELD_STATES:
            return Stage.BLOCKED
        if self.state in _WAITING_STATES:
            # With several partitions the reason is that of just one, and another may yet do.
            unfit = "," not in self.partition and _UNFIT_REASONS.fullmatch(self.reason)
            return Stage.BLOCKED if unfit or _HELD_REASONS.fullmatch(self.reason) else Stage.QUEUED
        if self.state == "COMPLETING" or self._in_grace_time:
            return Stage.LEAVING
        return Stage.RUNNING

    @property
    def _in_grace_time(self) -> bool:
        return self.state == "RUNNING" and self.preempted_at[:1].isdigit()

    def sighting(self, last_words: str = "") -> Sighting:
        if self.state == "RUNNING" and not self._in_grace_time:
            return Sighting(Stage.RUNNING)
        state = "being preempted" if self._in_grace_time else self.state
        detail = self.reason
        if detail == "NonZeroExitCode":
            with contextlib.suppress(ValueError, OverflowError):  # No cause to fail a listing.
                detail = f"it {describe_exit(_return_code(self.exit_code))}"
        elif detail == "JobLaunchFailure" and not last_words:
            detail += ": is the manager's `folder` shared with the compute nodes?"
        text = f"job {self.id} is {state}" + ("" if detail in ("", "None") else f" ({detail})")
        return Sighting(self.stage, f"{text}: {last_words}" if last_words else text)


def _return_code(text: str) -> int:
    """Slurm 22.05 writes a wait status, and recent releases CODE:SIGNAL."""
    code, _, signal = text.partition(":")
    if not signal:
        return os.waitstatus_to_exitcode(int(code))
    return -int(signal) or int(code)


def parse(listing: str, owns: Callable[[str], bool]) -> dict[str, Job]:
    """By node. A launch that was repeated can leave two jobs of one name: the livelier counts."""
    rows = (line.split("|", len(Job._fields) - 1) for line in listing.split("\n"))
    jobs = []
    for row in rows:
        if owns(row[0].strip()):
            if len(row) != len(Job._fields):
                raise ValueError(f"cannot read this line from squeue: {'|'.join(row)!r}")
            jobs.append(Job(*map(str.strip, row)))
    jobs.sort(key=lambda job: _LIVELIEST_FIRST.index(job.stage), reverse=True)
    return {job.name: job for job in jobs}
