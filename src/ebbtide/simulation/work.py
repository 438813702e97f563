"""Simulated calls, and the record of every time that one ran."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from ebbtide.model.options import Terms, Traits

if TYPE_CHECKING:
    from ebbtide.simulation.worker import SimWorker


class Run(Struct, eq=False):
    worker: "SimWorker"
    started_at: float

    @property
    def node(self) -> str:
        return self.worker.node.name

    @property
    def excused(self) -> bool:
        """Whether a fault or a deadline, rather than a plain drain, could have lost this run."""
        return self.worker.hurt or self.worker.node.hurt


class SimActor(Struct, eq=False):
    id: str
    traits: Traits
    grouped: bool
    restorable: bool = True
    killed: bool = False
    copies: int = 0  # How many processes have been started for it.
    serving: int = 0  # The newest of those that has been given a call.
    lives: int = 0  # How many times its constructor has run.
    counts: dict[int, int] = field(default_factory=dict)  # Calls begun in each life.
    last_started: dict[str, int] = field(default_factory=dict)  # By caller.


class Item(Struct, eq=False):
    """One call, or one item of a map."""

    terms: Terms
    seconds: float
    poison: bool = False  # It kills its worker.
    children: tuple[dict[str, Any], ...] = ()  # Options of those that it waits for, level by level.
    actor: SimActor | None = None
    number: int = 0  # Its place among its client's calls.
    cluster: str = ""
    life: int = 0  # Of the actor, when it ran.
    runs: list[Run] = field(default_factory=list)
    outcome: object = None  # "done", "cancelled" or an exception.
    settled_at: float | None = None

    def start(self, run: Run) -> None:
        account = run.worker.node.account
        if self.actor is None:
            assert account.cluster == self.cluster, f"a call of {self.cluster!r} ran in another"
        assert not account.on_loan or self.terms.retries, "what allows no retry ran on a loan"
        if self.runs:
            assert self.terms.retries, "a call that allows no retry ran twice"
            assert self.runs[-1].excused, (
                f"a call ran again though {self.runs[-1].node} had no fault"
            )
        self.runs.append(run)

    def settle(self, outcome: object, now: float) -> None:
        assert self.outcome is None, f"a future settled twice: {self.outcome!r}, then {outcome!r}"
        assert outcome != "done" or self.runs, "a call succeeded without having run"
        self.outcome, self.settled_at = outcome, now
