"""All that could ever be on offer, which tells work that must wait from work that cannot run."""

import itertools
from collections import Counter
from collections.abc import Iterable

from ebbtide.model import resources
from ebbtide.model.nodes import NodeType
from ebbtide.model.shape import Shape
from ebbtide.model.virtual import DEFAULT, title
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.ledger import Account, Ledger
from ebbtide.scheduling.request import Request


class Offers:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.types: dict[str, tuple[NodeType, int]] = {}  # With the most nodes that each may have.
        self.clusters: dict[str, dict[str, int]] = {}  # The limits of the virtual ones, by type.
        self.groups: dict[str, list[Shape]] = {}

    def feasible(self, request: Request) -> bool:
        if request.verdict is not None or self._removed(request.shape):
            return False
        if request.whole is not None:
            nodes = self._every_node(request.shape.cluster, len(request.whole.shapes))
            return gangs.plan(nodes, request.whole, {}) is not None
        return any(placement.could_fit(a, request.shape) for a in self._kinds(request.shape))

    def hopeless(self, request: Request) -> bool:
        """Of an infeasible request: whether even a new kind of node would be of no help."""
        shape = request.shape
        return request.verdict is not None or shape.group is not None or self._removed(shape)

    def _removed(self, shape: Shape) -> bool:
        return shape.cluster != DEFAULT and shape.cluster not in self.clusters

    def explain(self, request: Request) -> str:
        if request.verdict is not None:
            return request.verdict
        if self._removed(request.shape):
            return f"{title(request.shape.cluster)} has been removed"
        if request.shape.group is not None and request.shape.group not in self.groups:
            return f"{request.shape.group} has been removed"
        cluster = request.shape.cluster
        within = f" in {title(cluster)}" * (cluster != DEFAULT)
        for shape in dict.fromkeys(request.whole.shapes if request.whole else request.shapes):
            kinds = list(self._kinds(shape))
            if not any(placement.could_fit(account, shape) for account in kinds):
                reason = placement.explain(kinds, shape) or "there are no nodes"
                return f"nothing can fit {shape}{within}: {reason}"
        sizes = Counter(
            resources.describe(a.total.items()) for a in self._every_node(cluster, None)
        )
        most = ", ".join(f"{count} x [{size}]" for size, count in sizes.items()) or "no node"
        return f"nothing can fit {request.whole}{within}: the most that the limits allow is {most}"

    def _kinds(self, shape: Shape) -> Iterable[Account]:
        if shape.group is not None:
            return [
                _imagine(n, bundle, shape)
                for n, bundle in enumerate(self.groups.get(shape.group, ()))
            ]
        types = (_as(Account.of_type(k), k.name, shape.cluster) for k, _ in self.types.values())
        others = (
            _as(Account.empty("another node", a.total, a.labels), a.type, shape.cluster)
            for a in self._ledger.accounts.values()
            if a.pool is None
            and (a.cluster != shape.cluster or a.on_loan)
            and (a.open or a.resumable)
        )
        limits = self.clusters.get(shape.cluster)
        obtainable = (
            a for a in itertools.chain(types, others) if limits is None or a.type in limits
        )
        return itertools.chain(obtainable, self._ledger.by_cluster.get(shape.cluster, ()))

    def _every_node(self, cluster: str, enough: int | None) -> list[Account]:
        """The nodes that are up and those that could be launched, all empty, within its limits."""
        up = [a for a in self._ledger.accounts.values() if a.open or a.resumable]
        up.sort(key=lambda account: account.cluster != cluster)
        nodes = [_as(Account.empty(a.node, a.total, a.labels), a.type, cluster) for a in up]
        running = Counter(account.pool for account in up)
        for name, (kind, maximum) in self.types.items():
            more = range(min(maximum - running[name], enough or maximum))
            nodes += (_as(Account.of_type(kind, f"{name} {n}"), name, cluster) for n in more)
        if (limits := self.clusters.get(cluster)) is None:
            return nodes
        return [
            a for kind, most in limits.items() for a in [n for n in nodes if n.type == kind][:most]
        ]


def _as(account: Account, kind: str, cluster: str) -> Account:
    account.type, account.cluster = kind, cluster
    return account


def _imagine(index: int, bundle: Shape, asking: Shape) -> Account:
    """A bundle that may not be placed yet, so it is given the benefit of the doubt on where."""
    gpus = resources.offer_of(None, bundle.amount(resources.GPU) / resources.UNIT, None, None)
    account = Account.empty(asking.node or "", dict(bundle.needs) | gpus, dict(asking.labels))
    account.bundle, account.cluster = index, asking.cluster
    return account
