"""What actors and groups have in common: an owner, watchers, one request at a time, and an end.

They have no queue and no books of their own. Each asks the scheduler, as a task does.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct, field

from ebbtide.head.membership import Membership
from ebbtide.head.owners import Owners
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.errors import NotFound, Refused
from ebbtide.model.machine import NEVER
from ebbtide.model.shape import Shape, is_job, root_of
from ebbtide.scheduling.account import Lease
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

MAX_RESIDENTS = 1_000_000  # Of each kind.
# How many ended ones are remembered, with the cause. Older ones are only known to have ended.
MAX_EPITAPHS = 10_000


class Resident(Struct, eq=False, kw_only=True):
    id: str
    root: str  # It ends with this. One that is detached is its own root.
    principal: Principal  # Of its creator.
    fit_timeout_s: float
    watchers: dict[str, None] = field(default_factory=dict)
    request: Request | None = None
    unfit_since: float = NEVER

    @property
    def owner(self) -> str:
        return f"{self.root}/{self.id}"


R = TypeVar("R", bound=Resident)


class Residents(ABC, Generic[R]):
    def __init__(self, scheduler: Scheduler, membership: Membership, owners: Owners) -> None:
        self.scheduler = scheduler
        self.membership = membership
        self.owners = owners
        self.all: dict[str, R] = {}
        self.by_lease: dict[int, R] = {}  # Leaves out leases that have been told to end.
        self.changed: set[str] = set()  # Those whose records need saving.
        self.ended_roots: list[str] = []
        self.wake_at = NEVER
        self._by_root: dict[str, dict[str, R]] = {}
        self._unfit: dict[str, R] = {}
        self._expire_at = NEVER
        self._epitaphs: OrderedDict[str, m.Ended] = OrderedDict()

    @abstractmethod
    def granted(self, resident: R, leases: list[Lease], now: float) -> None: ...

    @abstractmethod
    def vacated(self, resident: R, lease: Lease, now: float) -> None:
        """One of its leases was rejected or lost."""

    @abstractmethod
    def whereabouts(self, resident: R, watcher: str) -> m.Message: ...

    @abstractmethod
    def dismantle(self, resident: R, reason: str) -> None: ...

    @abstractmethod
    def cannot_fit(self, resident: R, reason: str, now: float) -> None: ...

    def is_new(self, name: str, creator: str) -> bool:
        """False for an order that is repeated after a reconnection."""
        if name in self.all or name in self._epitaphs:
            self.watch(name, creator)
            return False
        if len(self.all) >= MAX_RESIDENTS:
            raise Refused(f"the limit of {MAX_RESIDENTS:,} has been reached")
        return True

    def root_for(self, creator: str, name: str, detached: bool) -> str:
        """What a job makes ends with it, even if that is detached."""
        return name if detached and not is_job(root_of(creator)) else root_of(creator)

    def patience(self, fit_timeout_s: float | None) -> float:
        return self.membership.settings.fit_timeout if fit_timeout_s is None else fit_timeout_s

    def add(self, resident: R) -> None:
        self.owners.add_root(resident.root, resident.principal)
        self.all[resident.id] = self._by_root.setdefault(resident.root, {})[resident.id] = resident
        self.changed.add(resident.id)

    def follow(self, resident: R, watcher: str) -> None:
        resident.watchers[watcher] = None
        self.owners[watcher].watching.add(resident.id)

    def hold(self, resident: R, lease: Lease) -> None:
        self.by_lease[lease.id] = resident
        self.owners.roots[resident.root].nodes.add(lease.node)
        self.changed.add(resident.id)

    def belongs_to_another(self, name: str, principal: Principal) -> bool:
        return name in self.all and not principal.may_touch(self.all[name].principal.user)

    def find(self, name: str) -> R:
        if name not in self.all:
            raise NotFound(self.epitaph(name).reason)
        return self.all[name]

    def epitaph(self, name: str) -> m.Ended:
        return self._epitaphs.get(name) or m.Ended(name, f"{name} has ended, or never existed")

    def watch(self, name: str, watcher: str) -> None:
        if self.belongs_to_another(name, self.owners[watcher].principal):
            self.owners.tell(watcher, m.Ended(name, f"{name} belongs to another user"))
        elif resident := self.all.get(name):
            self.follow(resident, watcher)
            self.owners.tell(watcher, self.whereabouts(resident, watcher))
        else:
            self.owners.tell(watcher, self.epitaph(name))

    def announce(self, resident: R) -> None:
        self.changed.add(resident.id)
        for watcher in resident.watchers:
            self.owners.tell(watcher, self.whereabouts(resident, watcher))

    def ask(self, resident: R, shape: Shape, now: float) -> Request:
        resident.request = self.scheduler.ask_once(resident.owner, shape, now)
        return resident.request

    def withdraw(self, resident: R, now: float) -> None:
        if resident.request is not None:
            resident.request = None
            self.scheduler.set_demand(resident.owner, [], now)

    def release(self, lease: Lease, reason: str, moved: bool = False) -> None:
        if resident := self.by_lease.pop(lease.id, None):
            self.changed.add(resident.id)
        self.membership.end(lease, reason, moved)

    def end(self, resident: R, reason: str, now: float, unschedulable: bool = False) -> None:
        self.withdraw(resident, now)
        self._unfit.pop(resident.id, None)
        self.dismantle(resident, reason)
        self.changed.add(resident.id)
        del self.all[resident.id], self._by_root[resident.root][resident.id]
        if not self._by_root[resident.root]:
            del self._by_root[resident.root]
        ended = self._epitaphs[resident.id] = m.Ended(resident.id, reason, unschedulable)
        if len(self._epitaphs) > MAX_EPITAPHS:
            self._epitaphs.popitem(last=False)
        for watcher in resident.watchers:
            self.owners[watcher].watching.remove(resident.id)
            self.owners.tell(watcher, ended)
        if resident.root == resident.id:
            self.ended_roots.append(resident.id)

    def root_gone(self, root: str, now: float) -> None:
        for resident in list(self._by_root.get(root, {}).values()):
            self.end(resident, "its owner has gone", now)

    def end_where(self, chosen: Callable[[Resident], bool], reason: str, now: float) -> None:
        for resident in list(filter(chosen, self.all.values())):
            self.end(resident, reason, now)

    def judged(self, resident: R, now: float) -> None:
        """The scheduler has changed its mind on whether the request could ever fit."""
        request = resident.request
        if request is None or request.key not in self.scheduler.infeasible:
            resident.unfit_since = NEVER
            self._unfit.pop(resident.id, None)
            return
        patience = resident.fit_timeout_s * (not self.scheduler.offers.hopeless(request))
        self._expire_at = min(self._expire_at, min(now, resident.unfit_since) + patience)
        if resident.unfit_since == NEVER:
            resident.unfit_since = now
            self._unfit[resident.id] = resident
            if patience:
                wait = f"Waiting up to {resident.fit_timeout_s:g} s for a node that fits."
                self.warn(resident, f"{self.scheduler.explain(request)}. {wait}")

    def warn(self, resident: R, text: str) -> None:
        for watcher in resident.watchers:
            self.owners.tell(watcher, m.Notice(text))

    def expire(self, now: float) -> float:
        """Give up on requests that nothing has fitted for too long. Says when the next is due."""
        if now < self._expire_at:
            return self._expire_at
        soonest = NEVER
        for resident in list(self._unfit.values()):
            request, due = resident.request, resident.unfit_since + resident.fit_timeout_s
            if request is None or request.key not in self.scheduler.infeasible:
                self._unfit.pop(resident.id, None)
                resident.unfit_since = NEVER
            elif due <= now or self.scheduler.offers.hopeless(request):
                del self._unfit[resident.id]
                self.cannot_fit(resident, self.scheduler.explain(request), now)
                soonest = now
            else:
                soonest = min(soonest, due)
        self._expire_at = soonest
        return soonest
