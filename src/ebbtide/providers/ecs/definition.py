"""What a task definition must be like to run a node."""

from collections.abc import Iterator
from typing import Any

from ebbtide.providers.ecs.settings import EcsSettings
from ebbtide.providers.ecs.sizes import Size
from ebbtide.wire.tokens import TOKEN_VARIABLE

SPOT_NOTICE_S = 120


def faults(definition: dict[str, Any], settings: EcsSettings, size: Size) -> Iterator[str]:
    if settings.subnets and definition.get("networkMode") != "awsvpc":
        yield "its networkMode must be awsvpc, since subnets are set"
    if not settings.subnets and definition.get("networkMode") == "awsvpc":
        yield "its networkMode is awsvpc, so set subnets"
    containers = {container["name"]: container for container in definition["containerDefinitions"]}
    if settings.container in containers:
        yield from _container_faults(containers[settings.container], settings, size)
    else:
        names = ", ".join(containers)
        yield f"it has no container {settings.container!r}, so set container to one of: {names}"


def _container_faults(
    container: dict[str, Any], settings: EcsSettings, size: Size
) -> Iterator[str]:
    if all(secret["name"] != TOKEN_VARIABLE for secret in container.get("secrets", ())):
        yield (
            f"the container's secrets must supply {TOKEN_VARIABLE}, "
            "a token from `ebbtide token create NAME --role node`"
        )
    if not container.get("essential", True):
        yield "the container must be essential, or the task would outlive its node"
    if container.get("restartPolicy", {}).get("enabled"):
        yield "the container must have no restartPolicy, since a node joins only once"
    if size.memory_mib and 0 < container.get("memory", 0) < size.memory_mib:
        yield (
            f"the container's memory of {container['memory']} MiB "
            f"is under the node's {size.memory_mib} MiB, so remove it"
        )
    if settings.capacity == "fargate-spot" and container.get("stopTimeout", 0) < SPOT_NOTICE_S:
        yield f"the container's stopTimeout must be {SPOT_NOTICE_S}, as long as a Spot notice"
