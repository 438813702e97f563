"""Who holds what. Free capacity is total minus leases; `check` rebuilds every index."""

from collections import Counter

from msgspec import Struct, field

from ebbtide.model import resources
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape

# An owner, and that owner's number for a shape.
RequestKey = tuple[str, int]


class Lease(Struct, frozen=True, gc=False):
    id: int
    node: str
    request: RequestKey
    shape: Shape

    @property
    def owner(self) -> str:
        return self.request[0]


class Account(Struct, eq=False):
    """One node's page of the ledger."""

    id: str
    total: Amounts
    labels: dict[str, str]
    free: Amounts
    open: bool = True
    leases: dict[int, Lease] = field(default_factory=dict)
    held: Counter[RequestKey] = field(default_factory=Counter)

    @classmethod
    def empty(cls, id: str, total: Amounts, labels: dict[str, str]) -> "Account":
        return cls(id, total, labels, dict(total))


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.leases: dict[int, Lease] = {}
        self.held: Counter[RequestKey] = Counter()
        self.used: dict[str, Amounts] = {}  # By owner.
        self.total: Amounts = {}

    def add_node(self, account: Account) -> None:
        assert account.id not in self.accounts and not account.leases, account
        self.accounts[account.id] = account
        resources.add(self.total, tuple(account.total.items()))

    def remove_node(self, node: str) -> None:
        account = self.accounts.pop(node)
        assert not account.leases, account
        resources.add(self.total, tuple(account.total.items()), -1)

    def grant(self, lease: Lease) -> None:
        assert lease.id not in self.leases, lease
        self.leases[lease.id] = self.accounts[lease.node].leases[lease.id] = lease
        self._charge(lease, 1)

    def release(self, lease_id: int) -> Lease:
        lease = self.leases.pop(lease_id)
        del self.accounts[lease.node].leases[lease_id]
        self._charge(lease, -1)
        return lease

    def _charge(self, lease: Lease, times: int) -> None:
        account = self.accounts[lease.node]
        resources.add(account.free, lease.shape.needs, -times)
        used = self.used.setdefault(lease.owner, {})
        resources.add(used, lease.shape.needs, times)
        if not any(used.values()):
            del self.used[lease.owner]
        for held in (self.held, account.held):
            held[lease.request] += times
            if not held[lease.request]:
                del held[lease.request]

    def share(self, amounts: Amounts) -> float:
        """The largest fraction of any one resource of the cluster that `amounts` make up."""
        total = self.total
        return max((n / total[name] for name, n in amounts.items() if total.get(name)), default=0)

    def check(self) -> None:
        for account in self.accounts.values():
            free = dict(account.total)
            for lease in account.leases.values():
                resources.add(free, lease.shape.needs, -1)
                assert self.leases[lease.id] is lease and lease.node == account.id, lease
            assert free == account.free, f"{account.id}: the index of free capacity is wrong"
            assert min(free.values(), default=0) >= 0, f"{account.id} is over-committed: {free}"
            assert account.held == Counter(lease.request for lease in account.leases.values())
        assert len(self.leases) == sum(len(a.leases) for a in self.accounts.values())
        assert self.held == Counter(lease.request for lease in self.leases.values())
        assert self.used.keys() == {lease.owner for lease in self.leases.values()}
