"""Launches with sbatch, lists with squeue and stops with scancel, always by the job's name."""

import asyncio
import sys

from ebbtide.model.provision import Cadence, Sighting, Stage
from ebbtide.providers.base import Launch, LaunchRefused, Provider, Site
from ebbtide.providers.slurm import commands, jobs
from ebbtide.providers.slurm.folder import Folder
from ebbtide.providers.slurm.script import job_script
from ebbtide.providers.slurm.settings import SlurmSettings
from ebbtide.wire import tokens


class SlurmProvider(Provider):
    Settings = SlurmSettings
    default_python = sys.executable  # Compute nodes usually mount what the login node does.

    def __init__(self, settings: SlurmSettings, site: Site) -> None:
        super().__init__(settings, site)
        self._settings = settings
        folder = settings.folder or tokens.state_folder(None) / "slurm"
        self._folder = Folder(folder.expanduser().absolute())
        self.cadence = Cadence(
            list_every_s=settings.poll_interval,
            list_gap_s=min(settings.poll_interval, 2.0),
            listing_lag_s=30.0,  # A busy controller may act on an sbatch that gave up waiting.
            calls_per_s=10.0,
            burst=20,
            parallel_calls=8,
            call_timeout_s=180.0,  # sbatch retries a full queue by itself for 120 s.
        )

    async def check(self) -> None:
        await self.list()
        await asyncio.to_thread(self._folder.prepare)
        await self._submit("#!/bin/bash\n", "--test-only")

    async def launch(self, launch: Launch) -> None:
        node = launch.node
        # Slurm has no idempotency key, and takes any number of jobs with one name.
        if launch.again and await self._jobs(f"--name={node}"):
            return
        try:
            await asyncio.to_thread(self._folder.write_secrets, node, launch.secrets)
        except OSError as error:
            raise LaunchRefused(f"cannot write the node's token file: {error}") from error
        try:
            await self._submit(
                job_script(launch.command, self._settings, self._folder.token_file(node)),
                f"--job-name={node}",
                "--no-requeue",
                f"--output={str(self._folder.log(node)).replace('%', '%%')}",
                "--open-mode=append",
            )
        except commands.Rejected as error:
            await asyncio.to_thread(self._folder.clear, node)
            raise LaunchRefused(str(error)) from error

    async def list(self) -> dict[str, Sighting]:
        return await asyncio.to_thread(self._survey, await self._jobs())

    async def stop(self, node: str) -> None:
        # The token goes first. A job that is just starting can miss Slurm's SIGTERM, and would
        # then run for all of KillWait.
        try:
            await asyncio.to_thread(self._folder.clear, node)
        finally:
            await self._run("scancel", "--me", f"--name={node}")

    def _survey(self, found: dict[str, jobs.Job]) -> dict[str, Sighting]:
        live = {node for node, job in found.items() if job.stage is not Stage.ENDED}
        self._folder.sweep(lambda node: self.site.owns(node) and node not in live)
        return {
            node: job.sighting(self._folder.last_words(node) if job.state == "FAILED" else "")
            for node, job in found.items()
        }

    async def _submit(self, script: str, *options: str) -> None:
        # Ours come first: an option of the user's that lacks its value takes the next word for it.
        await self._run("sbatch", *options, *self._settings.request(self.site), stdin=script)

    async def _jobs(self, *filters: str) -> dict[str, jobs.Job]:
        options = ("--me", "--all", "--states=all", "--noheader", jobs.FORMAT, *filters)
        return jobs.parse(await self._run("squeue", *options), self.site.owns)

    async def _run(self, program: str, *options: str, stdin: str = "") -> str:
        if self._settings.cluster:
            options = (f"--clusters={self._settings.cluster}", *options)
        return await commands.run(program, *options, stdin=stdin)
