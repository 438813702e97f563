"""Processes as the kernel sees them, whatever a system says about itself."""

import contextlib
import ctypes
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

PR_SET_CHILD_SUBREAPER = 36
EXIT_GRACE_S = 2


def run_contained(command: list[str], limit_s: float, **options) -> int:
    """Run a command, then end everything that it started. Raises TimeoutError past the limit."""
    # Orphans become our children instead of init's, so even a daemon can be counted and ended.
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")
    deadline = time.monotonic() + limit_s
    child = subprocess.Popen(command, start_new_session=True, **options)
    timer = threading.Timer(limit_s, child.kill)
    timer.start()
    try:
        # Reap orphans as they exit, as init would: their cluster may be waiting to see them go.
        while (pid := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid) != child.pid:
            os.waitpid(pid, 0)
        if time.monotonic() >= deadline:
            raise TimeoutError(f"still running after {limit_s:g} s")
        return child.wait()
    finally:
        timer.cancel()
        child.kill()
        child.wait()
        _end_descendants()


def _end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in psutil.wait_procs(descendants, timeout=EXIT_GRACE_S)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def trial_memory() -> int:
    """Bytes of proportional set size (PSS) in this trial and every process that it started."""
    total = 0
    # Start from the runner, which has adopted any process whose parent is gone.
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def lifetimes(list_pids: Callable[[], Iterable[int]]) -> Iterator[list[float]]:
    """Collect the seconds from creation to exit of each process that `list_pids` ever names.

    Leaving the block waits for all of them to exit.
    """
    seconds: list[float] = []
    leaving = threading.Event()

    def watch() -> None:
        seen: set[int] = set()
        alive: set[psutil.Process] = set()
        while alive or not leaving.is_set():
            new = set(list_pids()) - seen
            seen |= new
            alive |= {psutil.Process(pid) for pid in new}
            # Exits are timed finely, but the system is asked for its nodes only now and then.
            for _ in range(25):
                time.sleep(0.01)
                for process in [process for process in alive if _has_exited(process)]:
                    alive.remove(process)
                    seconds.append(_age(process))

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield seconds
        finally:
            leaving.set()
        watcher.result()


def _has_exited(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _age(process: psutil.Process) -> float:
    # The boot time is in whole seconds, so creation is exact only on the clock since boot.
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
