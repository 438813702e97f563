"""A private cluster of processes on this machine."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from ebbtide.api.client import Client
from ebbtide.api.config import HeadConfig, ManagerConfig
from ebbtide.api.private import NODE_TYPE, PrivateHead
from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.nodes import check_limits
from ebbtide.model.resources import checked_count, checked_labels, checked_number, parse_size

if TYPE_CHECKING:
    from ebbtide.api.dashboard import Dashboard
    from ebbtide.client.session import Session


class LocalCluster:
    """`nodes` fixes the size, and `max_nodes` makes it elastic. Resources are per node.

    By default the nodes share this machine's CPUs and memory equally. It returns once the
    minimum of nodes has joined, and runs until it is closed or this process ends.
    """

    def __init__(
        self,
        nodes: int | None = None,
        *,
        min_nodes: int = 0,
        max_nodes: int | None = None,
        cpu: float | None = None,
        gpu: float | None = None,
        memory: int | str | None = None,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        idle_timeout: float | None = None,
        heartbeat_timeout: float = HeadSettings().heartbeat_timeout,
        preemption_notice: float = HeadSettings().preemption_notice,
    ) -> None:
        if nodes is not None and (min_nodes or max_nodes is not None):
            raise ValueError("pass nodes for a fixed size, or min_nodes and max_nodes, not both")
        minimum = checked_count(min_nodes, "min_nodes")
        if max_nodes is not None:
            maximum = checked_count(max_nodes, "max_nodes")
        else:
            minimum = maximum = (minimum or 1) if nodes is None else checked_count(nodes, "nodes")
        if not checked_number(heartbeat_timeout, "heartbeat_timeout"):
            raise ValueError("heartbeat_timeout must be above zero")
        manager = ManagerConfig(
            NODE_TYPE,
            cpu=_number(cpu, "cpu"),
            gpu=_number(gpu, "gpu"),
            memory=None if memory is None else parse_size(memory),
            resources={name: checked_number(n, name) for name, n in dict(resources or {}).items()},
            labels=checked_labels(labels),
            min_nodes=minimum,
            max_nodes=maximum,
            idle_timeout=_number(idle_timeout, "idle_timeout"),
        )
        self._maximum = maximum
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        config = HeadConfig([manager], float(heartbeat_timeout), fit_timeout=0)
        config.preemption_notice = checked_number(preemption_notice, "preemption_notice")
        self._dashboard: Dashboard | None = None
        self._head = PrivateHead(config)
        self._control = self._head.connect()

    @property
    def address(self) -> str:
        return self._head.address

    @property
    def token(self) -> str:
        return self._head.token

    def dashboard(self) -> str:
        """A link to a live page about this cluster. It holds the token, so keep it to yourself."""
        from ebbtide.api.dashboard import Dashboard

        self._check_open()
        self._dashboard = self._dashboard or Dashboard(self.address, "127.0.0.1:0")
        return f"{self._dashboard.url}#token={self.token}"

    def client(self, **options: Any) -> Client:
        self._check_open()
        client = Client(self.address, token=self.token, **options)
        self._sessions.add(client._session)
        return client

    def scale(self, nodes: int) -> None:
        """Fix the size. It returns at once; busy nodes that must go are drained first."""
        count = checked_count(nodes, "nodes")
        self.adapt(minimum=count, maximum=count)

    def adapt(self, minimum: int = 0, maximum: int | None = None) -> None:
        """Follow demand between these sizes. The maximum defaults to the largest one so far."""
        self._check_open()
        minimum = checked_count(minimum, "minimum")
        maximum = (
            max(minimum, self._maximum) if maximum is None else checked_count(maximum, "maximum")
        )
        check_limits(minimum, maximum)
        self._maximum = max(self._maximum, maximum)
        self._control.ask(None, m.SetLimits, NODE_TYPE, minimum, maximum).result()

    def close(self) -> None:
        """Stop everything now. Calls of its clients that have not finished are cancelled."""
        for session in (*self._sessions, self._control):
            session.shutdown(wait=True, abort=True)
        self._head.stop()
        if self._dashboard is not None:
            self._dashboard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ebbtide.LocalCluster {self.address}{' closed' * self._control.closed}>"

    def _repr_html_(self) -> str:
        from ebbtide.api import notebook

        return notebook.cluster(repr(self), self._control)

    def _check_open(self) -> None:
        if self._control.closed:
            raise RuntimeError("the cluster has closed")


def _number(value: object, what: str) -> float | None:
    return None if value is None else checked_number(value, what)
