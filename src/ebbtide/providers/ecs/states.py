"""Reads a task as ECS describes it."""

from typing import Any

from ebbtide.model.provision import Sighting, Stage
from ebbtide.providers.ecs.request import NODE_VARIABLE

STARTING = ("PROVISIONING", "PENDING", "ACTIVATING")
STOPPING = ("DEACTIVATING", "STOPPING", "DEPROVISIONING")
STOPPED = ("STOPPED", "DELETED")


def node_of(task: dict[str, Any]) -> str:
    """Empty for a task that is no node."""
    for container in task.get("overrides", {}).get("containerOverrides", ()):
        for variable in container.get("environment", ()):
            if variable.get("name") == NODE_VARIABLE:
                return str(variable.get("value", ""))
    return ""


def sighting_of(task: dict[str, Any]) -> Sighting:
    status, code = task.get("lastStatus"), task.get("stopCode")
    if status in STOPPED:
        return Sighting(Stage.ENDED, _why_stopped(task))
    if code == "TaskFailedToStart":
        return Sighting(Stage.BLOCKED, _why_stopped(task))
    if code or status in STOPPING or task.get("desiredStatus") == "STOPPED":
        return Sighting(Stage.LEAVING, _why_stopped(task))
    if status in STARTING:
        return Sighting(Stage.QUEUED, f"its ECS task is {status}")
    return Sighting(Stage.RUNNING)


def _why_stopped(task: dict[str, Any]) -> str:
    parts = [task.get("stopCode"), task.get("stoppedReason")]
    for container in task.get("containers", ()):
        parts.append(container.get("reason"))
        if container.get("exitCode"):
            parts.append(f"{container.get('name')} exited with {container['exitCode']}")
    return "; ".join(dict.fromkeys(filter(None, parts)))
