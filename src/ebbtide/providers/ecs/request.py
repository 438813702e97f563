"""The RunTask request for a node. It is the same at every attempt, or its token would not match."""

import json
from typing import Any

from ebbtide.model.provision import TRIAL_TOKEN_VARIABLE
from ebbtide.providers.base import Launch, LaunchRefused, Site
from ebbtide.providers.ecs.settings import EcsSettings
from ebbtide.providers.ecs.sizes import Size
from ebbtide.wire.tokens import TOKEN_VARIABLE

# Says which node a task is. A tag would not do: StopTask deletes a task's tags.
NODE_VARIABLE = "EBBTIDE_NODE_ID"
MAX_OVERRIDES_CHARACTERS = 8192


def run_task(settings: EcsSettings, site: Site, size: Size, launch: Launch) -> dict[str, Any]:
    request: dict[str, Any] = {
        "taskDefinition": settings.task_definition,
        "clientToken": launch.node,
        "startedBy": site.owner,
        "overrides": _overrides(settings, site, size, launch),
    }
    provider = "FARGATE_SPOT" if settings.capacity == "fargate-spot" else settings.capacity_provider
    if provider:
        request["capacityProviderStrategy"] = [{"capacityProvider": provider, "weight": 1}]
    else:
        request["launchType"] = settings.capacity.upper()
    if settings.subnets:
        network: dict[str, Any] = {"subnets": settings.subnets}
        if settings.security_groups:
            network["securityGroups"] = settings.security_groups
        if settings.public_ip:
            network["assignPublicIp"] = "ENABLED"
        request["networkConfiguration"] = {"awsvpcConfiguration": network}
    if settings.tags:
        request["tags"] = [{"key": key, "value": value} for key, value in settings.tags.items()]
    return request


def _overrides(settings: EcsSettings, site: Site, size: Size, launch: Launch) -> dict[str, Any]:
    # Anyone who may describe tasks can read these, so the token comes from the task definition's
    # secrets. A trial's head does not know that token, and its own is worthless once it ends.
    environment = {NODE_VARIABLE: launch.node}
    if site.trial:
        environment[TRIAL_TOKEN_VARIABLE] = launch.secrets[TOKEN_VARIABLE]
    container = {
        "name": settings.container,
        "command": launch.command,
        "environment": [{"name": name, "value": value} for name, value in environment.items()],
    }
    gpus = {"resourceRequirements": [{"type": "GPU", "value": str(size.gpus)}]} if size.gpus else {}
    overrides = {"cpu": str(size.cpu_units), "containerOverrides": [container | gpus]}
    if size.memory_mib:
        overrides["memory"] = str(size.memory_mib)
    length = len(json.dumps(overrides, separators=(",", ":"), ensure_ascii=False))
    if length > MAX_OVERRIDES_CHARACTERS:
        raise LaunchRefused(
            f"the task's overrides take {length} characters, and ECS allows "
            f"{MAX_OVERRIDES_CHARACTERS}: shorten the manager's labels or resources"
        )
    return overrides
