"""`client.virtual_clusters`."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ebbtide.model import messages as m
from ebbtide.model.resources import checked_count, checked_flag, checked_number, checked_text
from ebbtide.model.shape import is_job
from ebbtide.model.status import VirtualCluster
from ebbtide.model.virtual import RECLAIM_S, Quotas, check_cluster_name

if TYPE_CHECKING:
    from ebbtide.client.session import Session

Nodes = Mapping[str, tuple[int, int] | int]


class VirtualClusters:
    """`nodes` gives each type of node a guarantee and a limit, or one number for both."""

    def __init__(self, session: Session, keeps: object = None) -> None:
        self._keeps = keeps  # The client, which ends if it is collected.
        self._session = session

    def create(
        self,
        name: str,
        nodes: Nodes,
        divisible: bool = False,
        lend: bool = False,
        reclaim_deadline: float = RECLAIM_S,
    ) -> VirtualCluster:
        """It returns at once. `reclaim_deadline` is how long borrowers get to finish."""
        reclaim_s = checked_number(reclaim_deadline, "reclaim_deadline")
        details = (
            _quotas(nodes),
            checked_flag(divisible, "divisible"),
            checked_flag(lend, "lend"),
            reclaim_s,
        )
        self._session.ask(None, m.CreateCluster, checked_cluster(name), *details).result()
        return self.get(name)

    def update(
        self,
        name: str,
        nodes: Nodes | None = None,
        revision: int | None = None,
        *,
        lend: bool | None = None,
        reclaim_deadline: float | None = None,
        deadline: float | None = None,
    ) -> VirtualCluster:
        """`nodes` replaces the whole map. It is refused unless `revision`, if given, is current.

        What still runs on a node that must leave is cut off after `deadline` seconds.
        """
        details = (
            None if nodes is None else _quotas(nodes),
            None if revision is None else checked_count(revision, "revision"),
            None if lend is None else checked_flag(lend, "lend"),
            _seconds(reclaim_deadline, "reclaim_deadline"),
            _seconds(deadline, "deadline"),
        )
        self._session.ask(None, m.UpdateCluster, checked_cluster(name), *details).result()
        return self.get(name)

    def get(self, name: str) -> VirtualCluster:
        return self._list(checked_cluster(name))[0]

    def list(self) -> builtins.list[VirtualCluster]:
        return self._list(None)

    def remove(self, name: str, force: bool = False) -> None:
        """One that is in use is refused, unless `force` ends all that is in it."""
        self._session.ask(
            None, m.RemoveCluster, checked_cluster(name), checked_flag(force, "force")
        ).result()

    def _list(self, name: str | None) -> builtins.list[VirtualCluster]:
        kind = builtins.list[VirtualCluster]
        return builtins.list(self._session.ask(kind, m.ListClusters, name).result())


def checked_cluster(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"expected the name of a virtual cluster, not {name!r}")
    for part in name.split("/", 1):
        if not is_job(part):
            check_cluster_name(part)
    return name


def _seconds(value: object, what: str) -> float | None:
    return None if value is None else checked_number(value, what)


def _quotas(nodes: object) -> Quotas:
    if not isinstance(nodes, Mapping) or not all(isinstance(kind, str) for kind in nodes):
        raise TypeError(f'nodes must be a mapping such as {{"local": (1, 3)}}, not {nodes!r}')
    quotas = {}
    for kind, given in nodes.items():
        pair = given if isinstance(given, Sequence) else (given, given)
        if len(pair) != 2:
            raise TypeError(f"expected the guarantee and the limit of {kind}, not {given!r}")
        guarantee, limit = pair
        quotas[checked_text(kind)] = (
            checked_count(guarantee, f"the guarantee of {kind}"),
            checked_count(limit, f"the limit of {kind}"),
        )
    return quotas
