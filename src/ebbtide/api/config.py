"""The head's configuration: what a TOML file holds, and what `LocalCluster` builds."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from ebbtide.hardware.measure import capacity
from ebbtide.head.settings import HeadSettings
from ebbtide.model import resources
from ebbtide.model.errors import ConfigError
from ebbtide.model.nodes import NodeType, check_limits, check_type_name
from ebbtide.wire import addresses

if TYPE_CHECKING:
    from ebbtide.providers import Provider

Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=0)]
# Loaded before workers are forked, so that a client inside a task starts at once.
PRELOAD = ["ebbtide.api.nested", "ebbtide.api.client"]
LOCAL = "local"
_DEFAULTS = HeadSettings()


class ManagerConfig(Struct):
    name: str
    provider: str = LOCAL
    cpu: float | None = None
    gpu: float | None = None
    memory: int | str | None = None
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    min_nodes: Count = 0
    max_nodes: Count | None = None
    spare_nodes: Count = 0
    idle_timeout: Seconds | None = None
    boot_timeout: Annotated[float, Meta(gt=0, le=1e9)] = 600.0
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    cost: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    python: str | None = None
    head_address: str | None = None
    _settings: Any = None  # The provider's own table, decoded.

    def __post_init__(self) -> None:
        check_type_name(self.name)
        if self.max_nodes is None:
            self.max_nodes = max(1, self.min_nodes, self.spare_nodes)
        check_limits(self.min_nodes, self.max_nodes)
        if self.head_address is not None:
            addresses.several(self.head_address)
        self.node_type()

    def node_type(self, apart: bool = False) -> NodeType:
        """`apart` says that its manager does not run in the head's process."""
        maximum, local = self.max_nodes or 0, self.provider == LOCAL
        if local:
            total = capacity(self.cpu, self.gpu, self.memory, self.resources, max(1, maximum))
        else:
            cpu = 1 if self.cpu is None else self.cpu
            total = resources.offer_of(cpu, self.gpu, self.memory, self.resources)
        return NodeType(
            name=self.name,
            total=total,
            labels=self.labels,
            min_nodes=self.min_nodes,
            max_nodes=maximum,
            idle_timeout=self.idle_timeout,
            boot_timeout=self.boot_timeout,
            spare_nodes=self.spare_nodes,
            priority=self.priority,
            cost=self.cost,
            standalone=apart or not local,
        )

    def make_provider(self, cluster: str, trial: bool = False, fresh: bool = False) -> "Provider":
        from ebbtide.providers import Site
        from ebbtide.providers.registry import provider_named

        kind, provider = self.node_type(), provider_named(self.provider)
        amounts = resources.to_public(kind.total)
        site = Site(
            owner=f"{self.name}-{cluster}",
            cpu=amounts.get(resources.CPU, 0.0),
            gpu=amounts.get(resources.GPU, 0.0),
            memory=None if self.memory is None else kind.total.get(resources.MEMORY),
            max_nodes=kind.max_nodes,
            trial=trial,
            fresh=fresh,
        )
        return provider(self._settings or provider.Settings(), site)


class HeadConfig(Struct):
    manager: list[ManagerConfig] = []
    heartbeat_timeout: Annotated[float, Meta(gt=0, le=1e9)] = _DEFAULTS.heartbeat_timeout
    fit_timeout: Seconds = _DEFAULTS.fit_timeout
    orphan_timeout: Annotated[float, Meta(ge=5, le=1e9)] = _DEFAULTS.orphan_timeout
    client_timeout: Seconds = _DEFAULTS.client_timeout
    preemption_notice: Seconds = _DEFAULTS.preemption_notice
    standbys: list[str] = []  # Other heads' addresses, for the nodes that this one launches.
    policy: str = "on-demand"

    def __post_init__(self) -> None:
        self.standbys = addresses.several(self.standbys) if self.standbys else []
        self.policy = self.policy.lower()

    def settings(self, durable: bool) -> HeadSettings:
        timeouts = (
            self.heartbeat_timeout,
            self.fit_timeout,
            self.orphan_timeout,
            self.client_timeout,
            self.preemption_notice,
        )
        return HeadSettings(*timeouts, durable)

    @classmethod
    def load(cls, path: Path, providers: bool = True) -> "HeadConfig":
        """All is checked here, before anything is launched. A replay needs no `providers`."""
        import tomllib

        from ebbtide.api.decoding import decode
        from ebbtide.scaling.policy import policy_named

        try:
            top = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            tables, folder = top.pop("manager", []), path.absolute().parent
            config = decode(top, cls, folder, "the top level")
            policy_named(config.policy)
            if not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
                raise ValueError("start each manager with [[manager]], in double brackets")
            config.manager = [_manager(table, folder, providers) for table in tables]
            names = [manager.name for manager in config.manager]
            if len(set(names)) < len(names):
                raise ValueError(f"two managers have the same name: {', '.join(names)}")
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path}: {error}") from None
        return config


def _manager(table: dict[str, Any], folder: Path, providers: bool) -> ManagerConfig:
    from ebbtide.api.decoding import decode
    from ebbtide.providers.registry import BUILT_IN, provider_named

    where = f"the manager {table['name']!r}" if "name" in table else "a manager"
    name = table["provider"] = str(table.get("provider", LOCAL)).lower()
    if not providers:  # Nor are local nodes held to this machine's size.
        table.pop(name, None)
        return decode(table | {"provider": "replay"}, ManagerConfig, folder, where)
    provider, own = provider_named(name), table.pop(name, {})
    for key, value in table.items():
        if isinstance(value, dict) and key not in ManagerConfig.__struct_fields__:
            if key in BUILT_IN:
                raise ValueError(f"{where} has a table for {key}, but its provider is {name!r}")
            if not own:
                raise ValueError(f"unknown table {key!r} in {where}: did you mean {name!r}?")
    config = decode(table, ManagerConfig, folder, where)
    config._settings = decode(own, provider.Settings, folder, f"[manager.{name}] of {where}")
    try:
        config.make_provider("000000")
    except (OSError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
    return config
