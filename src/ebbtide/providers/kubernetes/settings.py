"""The `[manager.kubernetes]` table, and the cluster that it points at."""

import os
import re
from pathlib import Path

from lightkube import ConfigError, KubeConfig, SingleConfig
from msgspec import Struct


class KubernetesSettings(Struct, forbid_unknown_fields=True):
    pod_template: Path | None = None
    image: str | None = None  # Takes the place of the template's.
    container: str | None = None  # The template's container that is the node.
    namespace: str | None = None
    kubeconfig: Path | None = None
    context: str | None = None

    def __post_init__(self) -> None:
        if not self.pod_template and not self.image:
            raise ValueError("give an image, a pod_template, or both")
        if self.container and not self.pod_template:
            raise ValueError("container picks one of a pod_template's, and there is no template")

    def login(self) -> SingleConfig | None:
        """As with kubectl, a kubeconfig that was asked for comes before the pod's own account."""
        path = self.kubeconfig or os.environ.get("KUBECONFIG")
        if isinstance(path, str) and os.pathsep in path:
            raise ConfigError("KUBECONFIG lists several files, so name one in `kubeconfig`")
        if path or self.context:
            return KubeConfig.from_file(path or "~/.kube/config").get(self.context)
        return KubeConfig.from_env().get()


def check_namespace(name: str) -> None:
    # It goes into URLs, and to lightkube "*" means all of them.
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError(f"the namespace {name!r} must be at most 63 of a-z, 0-9 and inner dashes")
