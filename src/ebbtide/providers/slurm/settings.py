"""The `[manager.slurm]` table, and the request that it makes of sbatch."""

import math
import re
from pathlib import Path

from msgspec import Struct

from ebbtide.providers.base import Site

# Each would hide a job from its listing, or make it something other than one run of one node.
RESERVED_OPTIONS = {
    "--array": "a node is one job",
    "--clusters": "set `cluster`",
    "--error": "logs go to `folder`",
    "--job-name": "a job is named by its node's id",
    "--nodes": "a node is one machine",
    "--output": "logs go to `folder`",
    "--requeue": "a node joins only once",
    "--test-only": "use `ebbtide manager check`",
    "--time": "set `time_limit`",
    "--uid": "only the manager's own jobs are listed",
    "--wait": "a launch must return at once",
    "--wrap": "use `setup`",
}


class SlurmSettings(Struct, forbid_unknown_fields=True):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    cluster: str | None = None
    time_limit: str | None = None
    sbatch_options: list[str] = []
    setup: list[str] = []
    folder: Path | None = None
    poll_interval: float = 30.0

    def __post_init__(self) -> None:
        # Slurm reads "30" as minutes and "4:00" as four minutes, which people often do not mean.
        if self.time_limit is not None and not re.fullmatch(
            r"(\d+-)?\d+:[0-5]\d:[0-5]\d", self.time_limit, re.ASCII
        ):
            raise ValueError(
                f"time_limit must be HOURS:MM:SS or DAYS-HOURS:MM:SS, not {self.time_limit!r}"
            )
        if self.cluster is not None and ("," in self.cluster or self.cluster == "all"):
            raise ValueError("cluster must name one cluster: give each a manager of its own")
        if not 0 < self.poll_interval < math.inf:
            raise ValueError(f"poll_interval must be above 0 seconds, not {self.poll_interval}")
        if "\\" in str(self.folder):
            raise ValueError("folder cannot hold a backslash, which Slurm drops from a log's path")
        for option in self.sbatch_options:
            _vet(option)

    def request(self, site: Site) -> list[str]:
        """What to ask for. The user's options come last, so they win."""
        options = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={max(1, math.ceil(site.cpu))}"]
        # sbatch refuses a request that puts the same need in two ways.
        if site.memory and not self._has_option(r"--mem(-per-[cg]pu)?="):
            options.append(f"--mem={math.ceil(site.memory / 2**20)}M")
        if site.gpu and not self._has_option(r"--gpus|--gres=(.*,)?gpu\b"):
            options.append(f"--gpus-per-node={math.ceil(site.gpu)}")
        named = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "time": self.time_limit,
        }
        options += [f"--{name}={value}" for name, value in named.items() if value]
        return options + self.sbatch_options

    def _has_option(self, pattern: str) -> bool:
        return any(re.match(pattern, option) for option in self.sbatch_options)


def _vet(option: str) -> None:
    name = option.partition("=")[0]
    if not re.fullmatch(r"--[a-z][a-z-]*", name):
        raise ValueError(f"sbatch_options: write {option!r} as --name or --name=value")
    for reserved, why in RESERVED_OPTIONS.items():
        if reserved.startswith(name):  # sbatch takes abbreviations.
            raise ValueError(f"sbatch_options cannot hold {reserved}: {why}")
