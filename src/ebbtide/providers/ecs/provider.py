"""Launches, lists and stops tasks."""

import math
from typing import Any, cast

from botocore.exceptions import ClientError

from ebbtide.model.provision import Cadence, Sighting
from ebbtide.providers.base import Launch, LaunchRefused, Provider, Site
from ebbtide.providers.ecs import definition, request, sizes
from ebbtide.providers.ecs.api import Api, error_code, had_no_effect
from ebbtide.providers.ecs.roster import Roster
from ebbtide.providers.ecs.settings import EcsSettings

Arns = list[str]

TASKS_PER_READ = 100
READS_PER_S = 10  # Half of what ECS allows the whole account in a region.


def cadence_of(settings: EcsSettings, site: Site) -> Cadence:
    calls_per_s, burst = (20, 20) if settings.on_fargate else (40, 100)
    reads = 2 * math.ceil(site.max_nodes / TASKS_PER_READ)  # To list them, and to describe them.
    return Cadence(
        list_every_s=max(settings.list_every, reads / READS_PER_S),
        list_gap_s=max(min(settings.list_every, 1.0), reads / READS_PER_S),
        listing_lag_s=settings.listing_lag,
        calls_per_s=calls_per_s,
        burst=burst,
        parallel_calls=2 * calls_per_s,  # Keeps up the rate while a call takes up to 2 s.
    )


class EcsProvider(Provider):
    Settings = EcsSettings

    def __init__(self, settings: EcsSettings, site: Site) -> None:
        super().__init__(settings, site)
        self._settings = settings
        self._size = sizes.on_fargate(site) if settings.on_fargate else sizes.on_ec2(site)
        self.cadence = cadence_of(settings, site)
        self._api = Api(settings, threads=self.cadence.parallel_calls + 1)  # One more to list.
        self._roster = Roster(site, settings.listing_lag)
        self._rebuilt = site.fresh
        self._rebuild_token: str | None = None

    async def check(self) -> None:
        name = self._settings.task_definition
        reply = await self._api.call("describe_task_definition", taskDefinition=name)
        if faults := [*definition.faults(reply["taskDefinition"], self._settings, self._size)]:
            raise ValueError(f"the task definition {name} cannot run nodes: {'; '.join(faults)}")
        await self.list()

    async def launch(self, launch: Launch) -> None:
        if launch.node not in self._roster:
            for arn in await self._run_task(launch):
                self._roster.launched(arn, launch.node)

    async def _run_task(self, launch: Launch) -> Arns:
        arguments = request.run_task(self._settings, self.site, self._size, launch)
        try:
            reply = await self._call("run_task", **arguments)
        except Exception as error:
            if error_code(error) == "ConflictException":  # Launched already, with other settings.
                return [*cast(Any, error).response.get("resourceIds", ())]
            # An error says nothing of what an earlier attempt did.
            if had_no_effect(error) and not launch.again:
                raise LaunchRefused(str(error)) from error
            raise
        if not reply.get("tasks"):
            reasons = "; ".join(map(_explain, reply.get("failures", ())))
            raise LaunchRefused(f"ECS could not place the task: {reasons or 'no reason given'}")
        return [task["taskArn"] for task in reply["tasks"]]

    async def list(self) -> dict[str, Sighting]:
        listed, token = await self._list_page(None, startedBy=self.site.owner)
        while token:
            page, token = await self._list_page(token, startedBy=self.site.owner)
            listed += page
        await self._describe(self._roster.to_describe(listed))
        await self._rebuild()
        self._roster.forget_old()
        return self._roster.sightings()

    async def _rebuild(self) -> None:
        """Find the tasks that began to stop before this process started, which ListTasks hides.

        startedBy allows no second filter, so this reads all that the family stopped in the last
        hour. That may take more calls than ECS allows at once, so it goes on where it left off.
        """
        while not self._rebuilt:
            try:
                page, token = await self._list_page(
                    self._rebuild_token, family=self._settings.family, desiredStatus="STOPPED"
                )
            except ClientError:
                self._rebuild_token = None  # It may have expired.
                raise
            await self._describe(page)
            self._rebuild_token, self._rebuilt = token, not token

    async def _list_page(self, token: str | None, **filters: str) -> tuple[Arns, str | None]:
        if token:
            filters["nextToken"] = token
        reply = await self._call("list_tasks", **filters)
        return reply["taskArns"], reply.get("nextToken")

    async def _describe(self, arns: Arns) -> None:
        for start in range(0, len(arns), TASKS_PER_READ):
            reply = await self._call("describe_tasks", tasks=arns[start : start + TASKS_PER_READ])
            for task in reply["tasks"]:
                self._roster.described(task)
            for failure in reply.get("failures", ()):
                if failure.get("reason") != "MISSING":
                    raise RuntimeError(f"ECS could not describe a task: {_explain(failure)}")
                self._roster.missing(failure["arn"])

    async def stop(self, node: str) -> None:
        if not self._rebuilt and node not in self._roster:
            await self.list()
        for arn in self._roster.live_arns(node):
            try:
                await self._call("stop_task", task=arn, reason="ebbtide no longer needs this node")
            except ClientError as error:
                # Only the text tells this error from others. A new task may yet turn up.
                if "task was not found" not in str(error) or self._roster.is_new(arn):
                    raise

    async def close(self) -> None:
        self._api.close()

    async def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return await self._api.call(operation, cluster=self._settings.cluster, **arguments)


def _explain(failure: dict[str, str]) -> str:
    return ": ".join(filter(None, (failure.get("reason"), failure.get("detail"))))
