"""All that could ever be on offer, which tells work that must wait from work that cannot run."""

from collections import Counter
from collections.abc import Iterable

from ebbtide.model import resources
from ebbtide.model.nodes import NodeType
from ebbtide.model.shape import Shape
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.ledger import Account, Ledger
from ebbtide.scheduling.request import Request


class Offers:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.types: dict[str, tuple[NodeType, int]] = {}  # With the most nodes that each may have.
        self.groups: dict[str, list[Shape]] = {}

    def feasible(self, request: Request) -> bool:
        if request.verdict is not None:
            return False
        if request.whole is not None:
            return (
                gangs.plan(self._every_node(len(request.whole.shapes)), request.whole, {})
                is not None
            )
        return any(placement.could_fit(a, request.shape) for a in self._kinds(request.shape))

    def hopeless(self, request: Request) -> bool:
        """Of an infeasible request: whether even a new kind of node would be of no help."""
        return request.verdict is not None or request.shape.group is not None

    def explain(self, request: Request) -> str:
        if request.verdict is not None:
            return request.verdict
        if request.shape.group is not None and request.shape.group not in self.groups:
            return f"{request.shape.group} has been removed"
        for shape in dict.fromkeys(request.whole.shapes if request.whole else request.shapes):
            kinds = list(self._kinds(shape))
            if not any(placement.could_fit(account, shape) for account in kinds):
                reason = placement.explain(kinds, shape) or "there are no nodes"
                return f"nothing can fit {shape}: {reason}"
        sizes = Counter(resources.describe(a.total.items()) for a in self._every_node(None))
        most = ", ".join(f"{count} x [{size}]" for size, count in sizes.items()) or "no node"
        return f"nothing can fit {request.whole}: the most that the limits allow is {most}"

    def _kinds(self, shape: Shape) -> Iterable[Account]:
        if shape.group is not None:
            return [
                _imagine(n, bundle, shape)
                for n, bundle in enumerate(self.groups.get(shape.group, ()))
            ]
        types = [Account.of_type(kind) for kind, _ in self.types.values()]
        return [*types, *self._ledger.accounts.values()]

    def _every_node(self, enough: int | None) -> list[Account]:
        """The nodes that are up and those that could be launched, all empty."""
        up = [account for account in self._ledger.accounts.values() if account.open]
        nodes = [Account.empty(account.node, account.total, account.labels) for account in up]
        running = Counter(account.pool for account in up)
        for name, (kind, maximum) in self.types.items():
            more = min(maximum - running[name], enough or maximum)
            nodes += (Account.of_type(kind, f"{name} {n}") for n in range(more))
        return nodes


def _imagine(index: int, bundle: Shape, asking: Shape) -> Account:
    """A bundle that may not be placed yet, so it is given the benefit of the doubt on where."""
    gpus = resources.offer_of(None, bundle.amount(resources.GPU) / resources.UNIT, None, None)
    account = Account.empty(asking.node or "", dict(bundle.needs) | gpus, dict(asking.labels))
    account.bundle = index
    return account
