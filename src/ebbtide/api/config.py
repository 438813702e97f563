"""The head's configuration: what a TOML file holds, and what `LocalCluster` builds."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ebbtide.head.settings import HeadSettings
from ebbtide.model.errors import ConfigError
from ebbtide.model.nodes import NodeType, check_limits, check_type_name
from ebbtide.node.measure import capacity
from ebbtide.wire import addresses

Seconds = Annotated[float, Meta(ge=0)]
Count = Annotated[int, Meta(ge=0)]
# Loaded before workers are forked, so that a client inside a task starts at once.
PRELOAD = ["ebbtide.api.nested", "ebbtide.api.client"]
_DEFAULTS = HeadSettings()


class ManagerConfig(Struct, forbid_unknown_fields=True):
    name: str
    provider: str = "local"
    cpu: float | None = None
    gpu: float | None = None
    memory: int | str | None = None
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    min_nodes: Count = 0
    max_nodes: Count | None = None
    idle_timeout: Seconds | None = None
    boot_timeout: Seconds = 600.0
    python: str = sys.executable

    def __post_init__(self) -> None:
        check_type_name(self.name)
        if self.provider != "local":
            raise ValueError(f"the provider must be 'local', not {self.provider!r}")
        if self.max_nodes is None:
            self.max_nodes = max(1, self.min_nodes)
        check_limits(self.min_nodes, self.max_nodes)
        self.node_type()

    def node_type(self) -> NodeType:
        maximum = self.max_nodes or 0
        total = capacity(self.cpu, self.gpu, self.memory, self.resources, max(1, maximum))
        return NodeType(
            self.name,
            total,
            self.labels,
            self.min_nodes,
            maximum,
            self.idle_timeout,
            self.boot_timeout,
        )


class HeadConfig(Struct, forbid_unknown_fields=True):
    manager: list[ManagerConfig] = []
    heartbeat_timeout: Annotated[float, Meta(gt=0)] = _DEFAULTS.heartbeat_timeout
    fit_timeout: Seconds = _DEFAULTS.fit_timeout
    orphan_timeout: Annotated[float, Meta(ge=5)] = _DEFAULTS.orphan_timeout
    client_timeout: Seconds = _DEFAULTS.client_timeout
    standbys: list[str] = []  # Other heads' addresses, for the nodes that this one launches.

    def __post_init__(self) -> None:
        self.standbys = addresses.several(self.standbys) if self.standbys else []
        names = [manager.name for manager in self.manager]
        if len(set(names)) < len(names):
            raise ValueError(f"two managers have the same name: {', '.join(names)}")

    def settings(self, durable: bool) -> HeadSettings:
        timeouts = (
            self.heartbeat_timeout,
            self.fit_timeout,
            self.orphan_timeout,
            self.client_timeout,
        )
        return HeadSettings(*timeouts, durable)

    @classmethod
    def load(cls, path: Path) -> "HeadConfig":
        try:
            return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=cls)
        except (OSError, UnicodeDecodeError, msgspec.MsgspecError) as error:
            raise ConfigError(f"{path}: {error}") from None
