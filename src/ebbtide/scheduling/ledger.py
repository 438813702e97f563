"""Who holds what. Free capacity is total minus leases; `check` rebuilds every index.

A lease is charged to an account: a node's, or that of the bundle that it is cut from. Only CPU
can be overdrawn, and only against what waiting tasks have lent.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, field, structs

from ebbtide.model import resources
from ebbtide.model.messages import Loan
from ebbtide.model.resources import CPU, PROCESSES, Amounts, Needs
from ebbtide.model.shape import Shape
from ebbtide.scheduling.account import Account, Lease, RequestKey
from ebbtide.scheduling.index import Index


class User(Struct, eq=False):
    """One user's work in one virtual cluster."""

    name: str
    cluster: str
    weight: float
    roots: int = 0
    used: Amounts = field(default_factory=dict)
    debt: float = 0.0


def bundle_total(needs: Needs) -> Amounts:
    return dict(needs) | {PROCESSES: resources.PROCESSES_PER_NODE}


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # Of nodes.
        self.bundles: dict[int, Account] = {}  # By lease.
        self.leases: dict[int, Lease] = {}
        self.on_node: dict[str, dict[int, Lease]] = {}  # Those within bundles too.
        self.held: Counter[RequestKey] = Counter()
        self.used: dict[str, Amounts] = {}  # By root client.
        self.users: dict[tuple[str, str], User] = {}
        self.user_of: dict[str, User] = {}  # By root client.
        self.by_cluster: dict[str, Index] = {}
        self.kinds: dict[object, dict[Account, None]] = {}  # Nodes that are alike when empty.
        self.lending: dict[Account, None] = {}  # Nodes whose own leases have made loans.
        self.yielding: dict[RequestKey, dict[int, Lease]] = {}  # Leases that could be recalled.
        self._totals: defaultdict[str, Amounts] = defaultdict(dict)

    def enrol(self, root: str, name: str, cluster: str, weight: float) -> None:
        user = self.user_of[root] = self.users.setdefault((name, cluster), User(name, cluster, 1))
        user.roots, user.weight = user.roots + 1, weight
        resources.add(user.used, tuple(self.used.get(root, {}).items()))

    def disenrol(self, root: str) -> None:
        user = self.user_of.pop(root)
        user.roots -= 1
        resources.add(user.used, tuple(self.used.get(root, {}).items()), -1)
        if not user.roots:
            del self.users[user.name, user.cluster]

    def add_node(self, account: Account) -> None:
        assert account.node not in self.accounts and not account.leases, account
        self.accounts[account.node], self.on_node[account.node] = account, {}
        self._list(account)

    def remove_node(self, node: str) -> None:
        account = self.accounts.pop(node)
        assert not self.on_node.pop(node), account
        self._unlist(account)
        self.lending.pop(account, None)

    @contextlib.contextmanager
    def refiling(self, account: Account) -> Iterator[None]:
        """For a change of what a node is open to."""
        self._unlist(account)
        yield
        self._list(account)

    def _list(self, account: Account) -> None:
        usable = account.open or account.resumable
        account.kind = (
            account.build,
            account.type,
            account.pool,
            account.cluster,
            account.on_loan,
            usable,
        )
        self.kinds.setdefault(account.kind, {})[account] = None
        if account.cluster not in self.by_cluster:
            self.by_cluster[account.cluster] = Index()
        self.by_cluster[account.cluster].add(account)
        resources.add(self._totals[account.cluster], account.build.total)

    def _unlist(self, account: Account) -> None:
        discard(self.kinds, account.kind, account)
        self.by_cluster[account.cluster].remove(account)
        resources.add(self._totals[account.cluster], account.build.total, -1)
        if not self.by_cluster[account.cluster]:
            del self.by_cluster[account.cluster], self._totals[account.cluster]

    def account_of(self, lease: Lease) -> Account:
        return self.accounts[lease.node] if lease.within is None else self.bundles[lease.within]

    def grant(self, lease: Lease, known_to_fit: bool = False) -> None:
        assert lease.id not in self.leases, lease
        account = self.account_of(lease)
        self._enter(lease, account)
        if account.free.get(CPU, 0) < 0 and lease.shape.amount(CPU):
            covered = account.free[CPU] + account.credit(lease.shape) >= 0
            assert covered or known_to_fit, f"{lease} does not fit"
            account.overdrafts.add(lease.id)
        if lease.shape.kind == "bundle":
            bundle = Account.empty(lease.node, bundle_total(lease.needs), account.labels)
            bundle.host, bundle.lease = account, lease.id
            self.bundles[lease.id] = bundle

    def release(self, lease_id: int) -> list[Lease]:
        """The lease, after any that were cut from it."""
        released = []
        if lease_id in self.bundles:
            for inner in list(self.bundles[lease_id].leases):
                released += self.release(inner)
            del self.bundles[lease_id]
        lease = self.leases[lease_id]
        account = self.account_of(lease)
        self._strike(lease, account)
        account.overdrafts.discard(lease_id)
        if account.loans:
            account.loans = [loan for loan in account.loans if loan.lease != lease_id]
            if not account.loans:
                self.lending.pop(account, None)
        return [*released, lease]

    def amend(self, lease_id: int, shape: Shape, cards: Needs) -> Lease:
        """Change a bundle's size, keeping what runs in it."""
        old, bundle = self.leases[lease_id], self.bundles[lease_id]
        new, account = structs.replace(old, shape=shape, cards=cards), self.account_of(old)
        self._strike(old, account)
        self._enter(new, account)
        bundle.total, bundle.known_build, bundle.known_state = bundle_total(new.needs), None, None
        bundle.free = _remaining(bundle.total, bundle.leases.values())
        return new

    def set_loans(self, node: str, loans: list[Loan]) -> None:
        for lease in self.on_node[node].values():
            self.account_of(lease).loans = []
        for loan in loans:
            if loan.lease in self.on_node[node]:
                self.account_of(self.leases[loan.lease]).loans.append(loan)
        self.lending.pop(account := self.accounts[node], None)
        if account.loans:
            self.lending[account] = None

    def excuse_debts(self, node: str) -> None:
        """After adopting a node's leases: any of them may be the one that was granted on a loan."""
        for lease in self.on_node[node].values():
            if (account := self.account_of(lease)).free.get(CPU, 0) < 0:
                account.overdrafts.add(lease.id)

    def _enter(self, lease: Lease, account: Account) -> None:
        self.leases[lease.id] = account.leases[lease.id] = self.on_node[lease.node][lease.id] = (
            lease
        )
        if lease.shape.kind == "task" or lease.shape.preemptible:
            self.yielding.setdefault(lease.request, {})[lease.id] = lease
        self._charge(lease, account, 1)

    def _strike(self, lease: Lease, account: Account) -> None:
        del self.leases[lease.id], account.leases[lease.id], self.on_node[lease.node][lease.id]
        if lease.request in self.yielding:
            discard(self.yielding, lease.request, lease.id)
        self._charge(lease, account, -1)

    def _charge(self, lease: Lease, account: Account, times: int) -> None:
        kin, node, account.known_state = lease.kin, account.host or account, None
        self.by_cluster[node.cluster].stale[node] = None
        resources.add(account.free, lease.needs, -times)
        account.actors += times * (lease.shape.kind == "actor")
        _count(self.held, lease.request, times)
        _count(account.held, kin, times)
        if account.host is not None:  # Its resources are counted in the bundle; its process is not.
            account.host.free[PROCESSES] -= times
            return
        if user := self.user_of.get(kin[0]):
            resources.add(user.used, lease.shape.needs, times)
        used = self.used.setdefault(kin[0], {})
        resources.add(used, lease.shape.needs, times)
        if not any(used.values()):
            del self.used[kin[0]]

    def share(self, amounts: Amounts, cluster: str) -> float:
        """The largest fraction of any one resource of the cluster that `amounts` make up."""
        total = self._totals.get(cluster, {})
        return max((n / total[name] for name, n in amounts.items() if total.get(name)), default=0)

    def check(self) -> None:
        accounts = [*self.accounts.values(), *self.bundles.values()]
        for account in accounts:
            leases = account.leases.values()
            free = _remaining(account.total, leases)
            if account.host is None:
                free[PROCESSES] -= len(self.on_node[account.node]) - len(leases)
            assert free == account.free, f"{account.name}: the index of free capacity is wrong"
            free[CPU] = free.get(CPU, 0) + sum(
                self.leases[n].shape.amount(CPU) for n in account.overdrafts
            )
            assert min(free.values()) >= 0, f"{account.name} is over-committed: {free}"
            assert all(self.account_of(self.leases[lease.id]) is account for lease in leases)
            assert dict(account.held) == Counter(lease.kin for lease in leases)
        assert len(self.leases) == sum(len(account.leases) for account in accounts)
        assert len(self.leases) == sum(map(len, self.on_node.values()))
        assert dict(self.held) == Counter(lease.request for lease in self.leases.values())
        users = {n.kin[0] for n in self.leases.values() if n.within is None and n.shape.needs}
        assert self.used.keys() == users
        listed = [(a, name) for name, accounts in self.by_cluster.items() for a in accounts]
        assert len(listed) == len(self.accounts) and all(a.cluster == name for a, name in listed)
        for index in self.by_cluster.values():
            index.check()
        for user in self.users.values():
            theirs = (n for n in self.leases.values() if self.user_of.get(n.kin[0]) is user)
            cpu = sum(n.shape.amount(CPU) for n in theirs if n.within is None)
            assert user.used.get(CPU, 0) == cpu, f"the use of {user.name} is miscounted"


def _remaining(total: Amounts, leases: Iterable[Lease]) -> Amounts:
    free = dict(total)
    for lease in leases:
        resources.add(free, lease.needs, -1)
    return free


def _count(counter: Counter[Any], key: Any, change: int) -> None:
    if count := counter.get(key, 0) + change:
        counter[key] = count
    else:
        counter.pop(key)


def discard(index: dict[Any, Any], heading: object, key: object) -> None:
    del index[heading][key]
    if not index[heading]:
        del index[heading]
