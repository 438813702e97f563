"""The real Slurm of tests/testbeds/slurm.sh. It cancels every job, so it runs on no other."""

import contextlib
import os
import subprocess
from pathlib import Path

import psutil
from support import wait_for

from providers.bed import Bed


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def processes_of(job_name):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SLURM_JOB_NAME") == job_name:
                found.append(process)
    return found


class SlurmBed(Bed):
    provider = "slurm"
    host = os.environ.get("TESTBED_HOST", Bed.host)
    refusal = "Required partition not available"

    @classmethod
    def lacks(cls):
        if not Path("/run/testbed/slurmctld").is_dir():
            return "needs Slurm: run pytest under tests/testbeds/slurm.sh"
        return None

    def settings(self):
        return f"[manager.slurm]\nfolder = '{self.folder / 'jobs'}'\npoll_interval = 0.5\n"

    def held(self):
        return slurm("squeue", "--all", "--noheader", "--format=%j").splitlines()

    def kill(self, node):
        for process in processes_of(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        slurm("scancel", f"--name={node}")

    def evict(self, node):
        slurm("scancel", f"--name={node}")

    def stall(self, on):
        self._send_jobs_to("stalled" if on else "main")

    def refuse(self, on):
        self._send_jobs_to("closed" if on else "main")

    def close(self):
        def emptied():
            held = self.held()
            for name in held:
                self.kill(name)
            return not held

        self._send_jobs_to("main")
        wait_for(emptied, "every job to end")

    def _send_jobs_to(self, partition):
        slurm("scontrol", "update", f"PartitionName={partition}", "Default=YES")
