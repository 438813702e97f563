"""The pod of a node, and the Secret that holds its token."""

import copy
import math
import os

from lightkube.models import core_v1 as core
from lightkube.models.meta_v1 import ObjectMeta, OwnerReference
from lightkube.resources.core_v1 import Pod, Secret

from ebbtide.model.provision import TIME_LEFT_VARIABLE
from ebbtide.providers.base import Launch, Site
from ebbtide.providers.kubernetes.settings import KubernetesSettings, check_namespace
from ebbtide.providers.kubernetes.template import read_template

OWNER_LABEL = "ebbtide/owner"
# On the pod, so that a manager with another template still understands the pods that it adopts.
CONTAINER_NOTE = "ebbtide/container"
SECRET_NOTE = "ebbtide/secret"

# How long an evicted node has for its running calls. It exits as soon as they are done.
DRAIN_GRACE_S = 3600
_KEEP_AUTOSCALERS_OFF = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


class Blueprint:
    """What all the pods of a site have in common."""

    def __init__(self, settings: KubernetesSettings, site: Site) -> None:
        template = read_template(settings.pod_template) if settings.pod_template else Pod()
        self._metadata = template.metadata or ObjectMeta()
        self._spec = template.spec or core.PodSpec(containers=[core.Container(name="node")])
        self._owner = site.owner
        self.namespace = settings.namespace or self._metadata.namespace
        if self.namespace:
            check_namespace(self.namespace)

        self._index = _node_index(self._spec, settings.container)
        node = self._spec.containers[self._index]
        node.image = settings.image or node.image
        if not node.image:
            raise ValueError(f"the container {node.name!r} has no image, and `image` is not set")
        if node.args:
            raise ValueError(
                f"the container {node.name!r} must have no args, since ebbtide supplies them; "
                "put a wrapper and its options in `command`"
            )
        _size(node, self._spec, site)
        _set_defaults(node, self._spec)

    def pod(self, launch: Launch) -> Pod:
        # Not just the node's id: an earlier pod's Secret may still be waiting to be collected.
        secret = f"{launch.node}-{os.urandom(4).hex()}"
        spec = copy.deepcopy(self._spec)
        node = spec.containers[self._index]
        # Kubernetes expands $(NAME) in a command, and turns $$ into $.
        node.command = [*(node.command or ()), *(w.replace("$", "$$") for w in launch.command)]
        ours = [_from_secret(secret, name) for name in launch.secrets]
        if spec.activeDeadlineSeconds:
            ours.append(core.EnvVar(name=TIME_LEFT_VARIABLE, value=str(spec.activeDeadlineSeconds)))
        taken = {variable.name for variable in ours}
        node.env = [variable for variable in node.env or () if variable.name not in taken] + ours
        notes = {CONTAINER_NOTE: node.name, SECRET_NOTE: secret}
        metadata = ObjectMeta(
            name=launch.node,
            labels=(self._metadata.labels or {}) | {OWNER_LABEL: self._owner},
            annotations=_KEEP_AUTOSCALERS_OFF | (self._metadata.annotations or {}) | notes,
            ownerReferences=self._metadata.ownerReferences,
        )
        return Pod(metadata=metadata, spec=spec)


def secret_for(pod: Pod, launch: Launch) -> Secret:
    """Owned by the pod from the start, so Kubernetes removes it whatever becomes of the manager."""
    assert pod.metadata and pod.metadata.uid
    owner = OwnerReference(apiVersion="v1", kind="Pod", name=launch.node, uid=pod.metadata.uid)
    metadata = ObjectMeta(name=note(pod, SECRET_NOTE), ownerReferences=[owner])
    return Secret(metadata=metadata, stringData=launch.secrets, immutable=True)


def note(pod: Pod, key: str) -> str:
    notes: dict[str, str] = (pod.metadata and pod.metadata.annotations) or {}
    return notes.get(key, "")


def _from_secret(secret: str, name: str) -> core.EnvVar:
    source = core.EnvVarSource(secretKeyRef=core.SecretKeySelector(name=secret, key=name))
    return core.EnvVar(name=name, valueFrom=source)


def _node_index(spec: core.PodSpec, wanted: str | None) -> int:
    names = [container.name for container in spec.containers]
    if wanted is None and len(names) == 1:
        return 0
    if wanted is None or wanted not in names:
        raise ValueError(f"`container` must name the template's node: one of {', '.join(names)}")
    return names.index(wanted)


def _size(node: core.Container, spec: core.PodSpec, site: Site) -> None:
    """Ask for what the node offers, of each resource that the template is silent on."""
    own = node.resources = node.resources or core.ResourceRequirements()
    stated = {
        name
        for resources in (own, spec.resources)
        if resources
        for name in (*(resources.requests or ()), *(resources.limits or ()))
    }
    has_gpu = own.claims or any("gpu" in name or name.startswith("nvidia.") for name in stated)
    offered = {
        "cpu": site.cpu and f"{max(1, round(site.cpu * 1000))}m",
        "memory": site.memory,
        "nvidia.com/gpu": 0 if has_gpu else math.ceil(site.gpu),
    }
    derived = {name: str(size) for name, size in offered.items() if size and name not in stated}
    own.requests = (own.requests or {}) | derived
    own.limits = (own.limits or {}) | derived


def _set_defaults(node: core.Container, spec: core.PodSpec) -> None:
    # An id joins once, so a restarted node would only be refused.
    spec.restartPolicy, node.restartPolicy, node.restartPolicyRules = "Never", None, None
    # Puts "No module named ebbtide" and the like in the pod's status.
    node.terminationMessagePolicy = node.terminationMessagePolicy or "FallbackToLogsOnError"
    if spec.terminationGracePeriodSeconds is None:
        spec.terminationGracePeriodSeconds = DRAIN_GRACE_S
    # Tasks get no login to Kubernetes unless the template gives them one.
    if spec.automountServiceAccountToken is None and not (
        spec.serviceAccountName or spec.serviceAccount
    ):
        spec.automountServiceAccountToken = False
