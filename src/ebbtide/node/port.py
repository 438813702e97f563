"""One client's stream of calls of one kind: what has come in, and what to report back."""

from collections import deque

from ebbtide.model import messages as m
from ebbtide.model.machine import Send
from ebbtide.node.pool import Pool
from ebbtide.node.records import Owner

# Short calls are sent ahead, enough to keep a worker busy for this long.
HORIZON_S = 0.025
_HORIZON_BYTES = 1024 * 1024


class Pace:
    """How many calls a worker should hold."""

    def __init__(self) -> None:
        self.duration_s: float | None = None
        self.depth = 1

    def measured(self, results: list[m.Done], last: m.Call) -> None:
        seconds = 0.0
        for done in results:
            seconds += done.seconds
        mean = seconds / len(results)
        duration = mean if self.duration_s is None else 0.75 * self.duration_s + 0.25 * mean
        by_size = _HORIZON_BYTES // (len(last.payload) + len(done.data) + 1)
        self.duration_s = duration
        self.depth = 1 + min(
            m.MAX_CALLS_PER_MESSAGE - 1, by_size, int(HORIZON_S / (duration + 1e-9))
        )


class Port:
    ordered = False  # Whether a call may overtake one whose values are still on the way.

    def __init__(self, owner: Owner, shape_id: int, pool: Pool) -> None:
        self.owner = owner
        self.shape_id = shape_id
        self.pool = pool
        self.queue: deque[m.Call] = deque()
        self.parked: list[m.Call] = []
        self.done: list[m.Done] = []
        self.returned: list[int] = []
        self._stated = (0, 0, 0)

    def accept(self, calls: list[m.Call]) -> None:
        values, parked = self.owner.values if self.owner.ready else {}, self.parked
        for call in calls:
            if (
                call.function in values
                and (not call.needs or values.keys() >= set(call.needs))
                and not (parked and self.ordered)
            ):
                self.queue.append(call)
            else:
                parked.append(call)

    def unpark(self) -> None:
        parked, self.parked = self.parked, []
        self.accept(parked)

    def cancel(self, ids: list[int], kill: bool) -> None:
        raise NotImplementedError

    def discard(self, ids: set[int]) -> None:
        """Answer for calls that are not in a worker, whether or not they were ever seen."""
        self.queue = deque(call for call in self.queue if call.id not in ids)
        self.parked = [call for call in self.parked if call.id not in ids]
        self.returned += sorted(ids)
        self.unpark()

    def hand_back(self, keep: int | None) -> int:
        """Return what is queued beyond `keep` or, with None, everything. Says how many."""
        calls = [self.queue.pop() for _ in range(len(self.queue) - (keep or 0))][::-1]
        if keep is None:
            calls += self.parked
            self.parked = []
        self.returned += [call.id for call in calls]
        return len(calls)

    def report(self, slots: int, window: int, duration_s: float | None, borrowed: int = 0) -> None:
        state = (slots, window, borrowed)
        if (self.done or self.returned or state != self._stated) and self.owner.peer is not None:
            report = m.Report(
                self.shape_id, self.done, self.returned, slots, window, duration_s, borrowed
            )
            self.pool.commands.append(Send(self.owner.peer, report))
            self.done, self.returned, self._stated = [], [], state
