"""An elastic cluster scheduler for tasks and actors on machines that come and go."""

import importlib

from ebbtide.model.errors import (
    ActorLost,
    AuthError,
    ClusterUnavailable,
    ConfigError,
    EbbtideError,
    NotFound,
    PayloadTooLarge,
    Refused,
    RemoteError,
    SchedulingWarning,
    StoreError,
    TaskTimeout,
    Unschedulable,
    VersionMismatch,
    WorkerLost,
)
from ebbtide.model.version import __version__ as __version__

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from ebbtide.api.actors import Actor
    from ebbtide.api.client import Client
    from ebbtide.api.cluster import LocalCluster
    from ebbtide.api.groups import Group
    from ebbtide.client.future import Future
    from ebbtide.client.values import Shared
    from ebbtide.model.status import Node
    from ebbtide.node.context import context

__all__ = [
    "Actor",
    "ActorLost",
    "AuthError",
    "Client",
    "ClusterUnavailable",
    "ConfigError",
    "EbbtideError",
    "Future",
    "Group",
    "LocalCluster",
    "Node",
    "NotFound",
    "PayloadTooLarge",
    "Refused",
    "RemoteError",
    "SchedulingWarning",
    "Shared",
    "StoreError",
    "TaskTimeout",
    "Unschedulable",
    "VersionMismatch",
    "WorkerLost",
    "context",
]

# Loaded on first use, so that `import ebbtide` costs nothing and a node loads no client.
_HOMES = {
    "Actor": "ebbtide.api.actors",
    "Group": "ebbtide.api.groups",
    "Shared": "ebbtide.client.values",
    "Client": "ebbtide.api.client",
    "LocalCluster": "ebbtide.api.cluster",
    "Future": "ebbtide.client.future",
    "Node": "ebbtide.model.status",
    "context": "ebbtide.node.context",
}


def __getattr__(name: str) -> object:
    if name in ("dask", "joblib", "ray", "tune"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ebbtide' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
