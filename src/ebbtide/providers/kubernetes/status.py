"""What a pod's status says of its node."""

from lightkube.models import core_v1 as core
from lightkube.resources.core_v1 import Pod

from ebbtide.model.provision import Sighting, Stage
from ebbtide.providers.kubernetes.manifests import CONTAINER_NOTE, SECRET_NOTE, note

# The kubelet retries these without end.
_HOPELESS = {
    "CreateContainerConfigError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
}
# It reports its own overload under the same reasons, and that passes.
_OVERLOAD = ("failed to sync", "QPS exceeded")
_KILLED_BY_SIGNAL = 128


def sighting(pod: Pod, secret_sent: bool) -> Sighting:
    """`secret_sent` says that the pod's Secret exists or is on its way."""
    status = pod.status or core.PodStatus()
    conditions = {(c.type, c.status): _words(c.reason, c.message) for c in status.conditions or ()}
    disruption = conditions.get(("DisruptionTarget", "True"))
    ending = _ending(status, note(pod, CONTAINER_NOTE))
    reason = _words(status.reason, status.message) or disruption or ending
    if status.phase in ("Succeeded", "Failed"):
        return Sighting(Stage.ENDED, reason)
    # A sidecar can keep the pod running after the node has ended.
    if disruption or ending or (pod.metadata and pod.metadata.deletionTimestamp):
        return Sighting(Stage.LEAVING, reason or "its pod is being deleted")
    if status.phase != "Pending":
        return Sighting(Stage.RUNNING)

    # The kubelet can look for the Secret in the moment before it is made.
    passing = (*_OVERLOAD, f'"{note(pod, SECRET_NOTE)}" not found') if secret_sent else _OVERLOAD
    waits = [c.state.waiting for c in _containers(status) if c.state and c.state.waiting]
    for wait in waits:
        if wait.reason in _HOPELESS and not any(text in (wait.message or "") for text in passing):
            return Sighting(Stage.BLOCKED, _words(wait.reason, wait.message))
    waiting = _words(waits[0].reason, waits[0].message) if waits else ""
    return Sighting(Stage.QUEUED, conditions.get(("PodScheduled", "False"), waiting))


def _containers(status: core.PodStatus) -> list[core.ContainerStatus]:
    return [*(status.initContainerStatuses or ()), *(status.containerStatuses or ())]


def _ending(status: core.PodStatus, node: str) -> str:
    """How the node's container ended, or the one whose failure kept it from starting."""
    ends = {c.name: end for c in _containers(status) if c.state and (end := c.state.terminated)}
    if node in ends:
        return _exit(ends[node])
    failed = (f"container {name}: {_exit(end)}" for name, end in ends.items() if end.exitCode)
    return next(failed, "") if status.phase == "Failed" else ""


def _exit(end: core.ContainerStateTerminated) -> str:
    if end.reason == "OOMKilled" and end.exitCode < _KILLED_BY_SIGNAL:  # The node outlived that.
        return f"exit code {end.exitCode}, some time after a process in it was OOMKilled"
    # The message is the end of the log, which explains nothing if the process was killed.
    lines = (end.message or "").strip().splitlines() if end.exitCode <= _KILLED_BY_SIGNAL else []
    return _words(f"{end.reason or 'Ended'} (exit code {end.exitCode})", *lines[-1:])


def _words(*parts: str | None) -> str:
    return ": ".join(part.strip() for part in parts if part)
