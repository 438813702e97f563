"""All that could ever be on offer, which tells work that must wait from work that cannot run."""

import itertools
from collections import Counter
from collections.abc import Iterator

from ebbtide.model import resources
from ebbtide.model.nodes import NodeType
from ebbtide.model.shape import Shape
from ebbtide.model.virtual import DEFAULT, title
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.ledger import Ledger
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
        if (whole := request.whole) is None:
            return any(placement.could_fit(a, request.shape) for a in self._kinds(request.shape))
        cluster, named = request.shape.cluster, {shape.node for shape in whole.shapes}
        present = (a for node in named if (a := self._ledger.accounts.get(node or "")))
        nodes = [_emptied(a, cluster, a.node) for a in present if a.open or a.resumable]
        for sample, count in self._stock(cluster):
            numbers = range(min(count, len(whole.shapes)))
            nodes += (_emptied(sample, cluster, f"{id(sample)} {n}") for n in numbers)
        return gangs.plan(nodes, whole, {}) is not None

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
                reason = placement.explain(kinds, shape, "kinds of node") or "there are no nodes"
                return f"nothing can fit {shape}{within}: {reason}"
        sizes: Counter[str] = Counter()
        for sample, count in self._stock(cluster):
            sizes[resources.describe(sorted(sample.total.items()))] += count
        most = ", ".join(f"{count} x [{size}]" for size, count in (+sizes).items()) or "no node"
        return f"nothing can fit {request.whole}{within}: the most that the limits allow is {most}"

    def _kinds(self, shape: Shape) -> Iterator[Account]:
        """One of each kind of place that it has, or could come to have."""
        ledger, cluster = self._ledger, shape.cluster
        if shape.group is not None:
            bundles = enumerate(self.groups.get(shape.group, ()))
            yield from (_imagine(n, bundle, shape) for n, bundle in bundles)
            return
        limits = self.clusters.get(cluster)
        for kind, _ in self.types.values():
            if limits is None or kind.name in limits:
                (account := Account.of_type(kind)).cluster = cluster
                yield account
        for alike in ledger.kinds.values():
            newest = next(reversed(alike))
            if shape.timeout > newest.time_left_s:
                newest = max(alike, key=lambda account: account.time_left_s)
            if newest.cluster == cluster:
                yield newest
            obtainable = (limits is None or newest.type in limits) and (
                newest.open or newest.resumable
            )
            if newest.pool is None and obtainable and (newest.cluster != cluster or newest.on_loan):
                yield _emptied(newest, cluster, "another node")
        special = itertools.chain([ledger.accounts.get(shape.node or "")], ledger.lending)
        yield from (account for account in special if account and account.cluster == cluster)

    def _stock(self, cluster: str) -> Iterator[tuple[Account, int]]:
        """The kinds of node that are up or could be launched, and how many of each it may have."""
        up = [(next(iter(alike)), len(alike)) for alike in self._ledger.kinds.values()]
        up = [(sample, count) for sample, count in up if sample.open or sample.resumable]
        up.sort(key=lambda entry: entry[0].cluster != cluster)
        for name, (kind, maximum) in self.types.items():
            running = sum(count for sample, count in up if sample.pool == name)
            up.append((Account.of_type(kind), max(0, maximum - running)))
        left = Counter(self.clusters[cluster]) if cluster != DEFAULT else None
        for sample, count in up:
            if left is not None:
                left[sample.type] -= (count := min(count, left[sample.type]))
            yield sample, count


def _emptied(sample: Account, cluster: str, name: str) -> Account:
    account = Account.empty(name, sample.total, sample.labels)
    account.cluster = cluster
    return account


def _imagine(index: int, bundle: Shape, asking: Shape) -> Account:
    """A bundle that may not be placed yet, so it is given the benefit of the doubt on where."""
    gpus = resources.offer_of(None, bundle.amount(resources.GPU) / resources.UNIT, None, None)
    account = Account.empty(asking.node or "", dict(bundle.needs) | gpus, dict(asking.labels))
    account.bundle, account.cluster = index, asking.cluster
    return account
