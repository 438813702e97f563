"""What the head tells clients unasked, so that no work waits in silence."""

from ebbtide.head.actors import Actors
from ebbtide.head.desk import Desk
from ebbtide.head.scaler import Scaler
from ebbtide.model import messages as m
from ebbtide.model.nodes import NodeState
from ebbtide.scaling.fleet import Fleet
from ebbtide.scheduling import deadlock
from ebbtide.scheduling.request import Request

# Work that has held nothing for this long is checked for whether it ever can.
STUCK_AFTER_S = 1.0
WARN_AGAIN_S = 300.0
CONTENTION_EVERY_S = 0.25
MAX_LEASES_PER_CHECK = 10_000


class Notices:
    def __init__(self, fleet: Fleet, actors: Actors, scaler: Scaler, desk: Desk) -> None:
        self._scaler = scaler
        self._fleet = fleet
        self._desk = desk
        self._scheduler = actors.scheduler
        self._membership = actors.membership
        self._owners = actors.owners
        self._warned: dict[object, float] = {}
        self._stuck_check_at = self._contention_at = 0.0

    def report_contention(self, now: float) -> None:
        held, fronts = self._scheduler.ledger.held, self._scheduler.fronts()
        if now >= self._contention_at and any(
            r.key not in held and not r.borrowing for r in fronts
        ):
            self._contention_at = now + CONTENTION_EVERY_S
            for owner in dict.fromkeys(key[0] for key in self._scheduler.ledger.yielding):
                self._owners.tell(owner, m.Contended())

    def find_stuck(self, now: float) -> None:
        """Tell callers of work that waiting will not help, so that nothing hangs in silence."""
        if now < self._stuck_check_at:
            return
        self._stuck_check_at, scheduler = now + STUCK_AFTER_S / 2, self._scheduler
        self._warned = {key: until for key, until in self._warned.items() if until > now}
        findings: dict[object, str | None] = {}
        # Each finding looks at every lease, so a large cluster gets a few at a time, or none.
        budget = MAX_LEASES_PER_CHECK // (1 + len(scheduler.ledger.leases))
        for request in list(scheduler.fronts()):
            served = request.key in scheduler.ledger.held or request.borrowing
            if served or now < request.unserved_since + STUCK_AFTER_S:
                continue
            if self._scaler.may_supply(request):
                continue
            if deadlock.blocked_by_ancestors(scheduler, request):
                reason = "the tasks that wait for it hold what it needs, and they lend only CPU"
                reason += ", which a group cannot borrow" * (request.gang is not None)
                scheduler.condemn(request, f"nothing can fit {request}: {reason}")
                continue
            wish = request.gang or request.shape
            if wish not in findings and budget > 0:
                findings[wish], budget = self._desk.reports.blockers(request), budget - 1
            if (
                findings.get(wish)
                and request.shape.warn
                and (request.root, wish) not in self._warned
            ):
                self._warned[request.root, wish] = now + WARN_AGAIN_S
                self._warn(request, f"{request} cannot be placed: {findings[wish]}")
        self._desk.reports.findings = findings

    def _warn(self, request: Request, text: str) -> None:
        residents, resident = self._desk.resident_of(request.owner)
        if resident is None:
            self._owners.tell(request.owner, m.Notice(text))
        else:
            residents.warn(resident, text)

    def pass_on_verdicts(self, now: float) -> None:
        scheduler = self._scheduler
        for name in sorted(scheduler.verdicts_changed):
            if name in self._owners:
                unfit = scheduler.unfit(name)
                reasons = {request.key[1]: scheduler.explain(request) for request in unfit}
                final = [request.key[1] for request in unfit if scheduler.offers.hopeless(request)]
                self._owners.tell(name, m.Unfit(reasons, final))
            else:
                residents, resident = self._desk.resident_of(name)
                if resident is not None:
                    residents.judged(resident, now)
        scheduler.verdicts_changed.clear()

    def report_launches(self) -> None:
        failure = None
        for pool in dict.fromkeys(self._membership.failed_launches):
            failure = f"a node of type {pool.type.name} failed to start: {pool.error}"
            for request in {r.owner: r for r in self._scheduler.fronts()}.values():
                self._warn(request, failure)
        self._membership.failed_launches.clear()
        if self._desk.awaiting_minimum and (failure or self._has_minimum()):
            while self._desk.awaiting_minimum:
                owner, question = self._desk.awaiting_minimum.pop()
                self._owners.tell(
                    owner, m.Answer(question, error=failure, error_type="EbbtideError")
                )

    def _has_minimum(self) -> bool:
        pools = self._fleet.pools.values()
        return bool(pools) and all(len(p.having(NodeState.READY)) >= p.minimum for p in pools)
