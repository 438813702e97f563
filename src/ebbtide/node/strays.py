"""Subprocesses that have left their worker's process group, as daemons do. Linux only.

The fork server adopts them when their parents end. It tells whose they are by a resource limit
that Linux no longer uses: unlike a variable of the environment, that outlasts any fork or exec.
"""

import contextlib
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Container
from pathlib import Path

# From SIGTERM to SIGKILL. Some are there to tidy up after their worker.
GRACE_S = 5.0
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10


def mark() -> None:
    """In a worker: all that it starts from now on is its own."""
    if _can_mark():
        resource.setrlimit(_RLIMIT_LOCKS, (os.getpid(), resource.RLIM_INFINITY))


def _can_mark() -> bool:
    return (
        sys.platform == "linux" and resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY
    )


class Strays:
    def __init__(self) -> None:
        self.kill_at: dict[int, float] = {}  # For those that have been told to end.
        if _can_mark():
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))

    @property
    def patience_s(self) -> float | None:
        """How soon `end` is due again, unless a child ends first."""
        due = min(self.kill_at.values(), default=math.inf)
        return None if due == math.inf else max(0.0, due - time.monotonic())

    def end(self, workers: Container[int]) -> None:
        """Those of workers other than these. As each one dies, its own children are adopted."""
        now, told, self.kill_at = time.monotonic(), self.kill_at, {}
        for pid in _children():
            with contextlib.suppress(PermissionError):  # It has become another user.
                if pid in workers or _owner(pid) in workers:
                    continue
                if pid not in told:
                    os.kill(pid, signal.SIGTERM)
                elif now >= told[pid]:
                    os.kill(pid, signal.SIGKILL)
                    told[pid] = math.inf
                self.kill_at[pid] = told.get(pid, now + GRACE_S)


def _children() -> list[int]:
    with contextlib.suppress(FileNotFoundError):  # Not every system or kernel has it.
        return list(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_bytes().split()))
    return []


def _owner(pid: int) -> int:
    assert sys.platform == "linux"
    return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
