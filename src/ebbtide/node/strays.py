"""Subprocesses that have left their worker's process group, as daemons do. Linux only.

The fork server adopts them when their parents end. It tells whose they are by a resource limit
that Linux no longer uses: unlike a variable of the environment, that outlasts any fork or exec.
"""

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Container
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10


def adopt() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def mark() -> None:
    """In a worker: all that it starts from now on is its own."""
    if sys.platform == "linux":
        with contextlib.suppress(ValueError):  # Under a lower hard limit.
            resource.setrlimit(_RLIMIT_LOCKS, (os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def kill(workers: Container[int]) -> list[int]:
    """Those of workers other than these. As each one dies, its own children are adopted."""
    killed = []
    if sys.platform == "linux":
        with contextlib.suppress(FileNotFoundError):  # A kernel may be built without it.
            children = Path(f"/proc/self/task/{os.getpid()}/children").read_bytes()
            for pid in (pid for pid in map(int, children.split()) if pid not in workers):
                with contextlib.suppress(PermissionError):  # It has become another user.
                    if resource.prlimit(pid, _RLIMIT_LOCKS)[0] not in workers:
                        os.kill(pid, signal.SIGKILL)
                        killed.append(pid)
    return killed
