"""The CPU of a task or actor that waits, lent to its children.

Each loan has a scheduler of the same class as the head's, over that CPU alone. If none of the
children can use it, it is passed up to the head instead; never both, so it has one allocator.
"""

import itertools
from collections.abc import Iterator

from msgspec import Struct, structs

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER
from ebbtide.model.resources import CPU
from ebbtide.model.shape import Shape
from ebbtide.node.records import Owner, Worker
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.ledger import Ledger, bundle_total
from ebbtide.scheduling.placement import Cause
from ebbtide.scheduling.scheduler import Scheduler

# A brief wait is not worth the head's attention.
PASS_UP_AFTER_S = 0.01


class Loan(Struct, eq=False):
    worker: Worker
    borrower: Owner  # The client inside that worker.
    statement: m.Lend
    scheduler: Scheduler
    account: Account | None = None
    unused_since: float = NEVER


class Loans:
    def __init__(self, ledger: Ledger) -> None:
        self.by_worker: dict[Worker, Loan] = {}
        self.by_lease: dict[int, Loan] = {}
        self.due: dict[Loan, None] = {}
        self.passed_up: dict[Loan, m.Loan] = {}
        self.changed = False  # What is passed up has.
        self.taken_back: list[int] = []  # The leases that such loans were from.
        self.wake_at = NEVER
        self._ledger = ledger
        self._unused: dict[Loan, None] = {}
        self._lease_ids = itertools.count(-1, -1)  # The head's are positive.

    def stated(self, worker: Worker, borrower: Owner, statement: m.Lend) -> Loan:
        loan = self.by_worker.get(worker)
        if loan is None or loan.borrower is not borrower:
            loan = Loan(worker, borrower, statement, Scheduler(self._lease_ids))
        self.by_worker[worker], loan.statement, self.due[loan] = loan, statement, None
        return loan

    def forget(self, worker: Worker) -> None:
        if loan := self.by_worker.pop(worker, None):
            self.due[loan] = None

    def release(self, lease: int, now: float) -> None:
        loan = self.by_lease.pop(lease)
        loan.scheduler.release(lease, now)
        self.due[loan] = None

    def waiting(self, loan: Loan) -> m.Seat | None:
        """The lender's seat, if it is waiting now. The statement may be about another task."""
        worker, statement = loan.worker, loan.statement
        if statement.wants is None or worker.killed or self.by_worker.get(worker) is not loan:
            return None
        seat = worker.seat
        if seat is None or seat.lineage[-1] not in self._ledger.leases:
            return None
        in_that_task = worker.sent and statement.answered == worker.answered
        return seat if in_that_task or seat.shape.kind == "actor" else None

    def review(self, now: float) -> None:
        if now >= self.wake_at:
            self.wake_at = NEVER
            self.due |= self._unused

    def decide(self, loan: Loan, now: float) -> Iterator[tuple[Lease, m.Seat]]:
        """Leases for the lender's children. Those to recall are in the loan's scheduler."""
        seat = self.waiting(loan)
        cpu = seat.shape.amount(CPU) if seat else 0
        wants = (loan.statement.wants or []) if cpu else []
        local: list[m.Want] = []
        if seat is not None and wants:
            self._size(loan, cpu, self._ledger.leases[seat.lineage[-1]].node)
            if loan.account is not None and not self._in_debt(loan, seat):
                local = [w for want in wants if (w := _eligible(want, seat.shape, loan.account))]
        scheduler = loan.scheduler
        if loan.account is not None:
            scheduler.set_demand(loan.borrower.id, local, now)
            scheduler.set_open(loan.account, bool(local))
            for request, [lease] in scheduler.place(now):
                assert seat is not None
                self.by_lease[lease.id] = loan
                shape = next(want.shape for want in wants if want.shape_id == request.key[1])
                yield lease, structs.replace(seat, shape=shape)
        unused = seat if cpu and not local and not scheduler.ledger.leases else None
        self._pass_up(loan, unused, 0.0 if wants else PASS_UP_AFTER_S, now)

    def _size(self, loan: Loan, cpu: int, node: str) -> None:
        """A worker's next task may have another amount of CPU."""
        if loan.account is not None and loan.account.total[CPU] != cpu and not loan.account.leases:
            loan.scheduler.ledger.remove_node(node)
            loan.account = None
        if loan.account is None:
            host = self._ledger.accounts[node]
            loan.account = Account.empty(node, bundle_total(((CPU, cpu),)), host.labels)
            loan.account.on_loan = host.on_loan
            loan.scheduler.add_node(loan.account)

    def _in_debt(self, loan: Loan, seat: m.Seat) -> bool:
        """Whether tasks that the head placed on lent CPU leave this loan nothing to give."""
        account = self._ledger.account_of(self._ledger.leases[seat.lineage[-1]])
        if not any(account.leases[n].shape.kind == "task" for n in account.overdrafts):
            return False
        own = self.passed_up[loan].cpu if loan in self.passed_up else 0
        return account.free[CPU] + sum(other.cpu for other in account.loans) < own

    def _pass_up(self, loan: Loan, seat: m.Seat | None, patience: float, now: float) -> None:
        self._unused.pop(loan, None)
        if seat is None:
            loan.unused_since = NEVER
            if taken_back := self.passed_up.pop(loan, None):
                self.changed = True
                self.taken_back.append(taken_back.lease)
            return
        loan.unused_since = min(loan.unused_since, now)
        if now < loan.unused_since + patience:
            self._unused[loan] = None
            self.wake_at = min(self.wake_at, loan.unused_since + patience)
            return
        offer = m.Loan(seat.lineage[-1], seat.shape.depth, seat.shape.amount(CPU))
        self.changed |= self.passed_up.get(loan) != offer
        self.passed_up[loan] = offer


def _eligible(want: m.Want, parent: Shape, account: Account) -> m.Want | None:
    """The want as the loan's scheduler should see it: for no more leases than the loan holds."""
    shape, cpu = want.shape, want.shape.amount(CPU)
    if shape.group is not None:
        if shape.group != parent.group or shape.bundle not in (None, parent.bundle):
            return None
        shape = structs.replace(shape, group=None, bundle=None)
    why = placement.refusal(account, shape, account.total)
    if shape.placement == "spread" or not cpu or (why and why.cause is not Cause.DRAINING):
        return None
    return m.Want(want.shape_id, shape, min(want.count, account.total[CPU] // cpu), 0.0, None)
