"""A timeline of calls, in the JSON trace format that Perfetto and Chrome open."""

import heapq
import itertools
from collections.abc import Iterator
from typing import IO, Any

import msgspec
from msgspec import Struct

from ebbtide.client.tasks import Settle
from ebbtide.model.messages import Outcome

MAX_CALLS = 1_000_000
_US = 1e6


class _Span(Struct, gc=False):
    node: str
    pid: int
    started_at: float  # By its node's clock.
    seconds: float
    title: str
    actor: str | None
    items: int  # For a chunk of a map, and otherwise 0.
    attempt: int
    raised: bool
    queued_at: float


class Trace:
    def __init__(self, now: float) -> None:
        self._began_at = now
        self._spans: list[_Span] = []
        self._offsets: dict[str, float] = {}  # From each node's clock to ours.
        self.dropped = 0

    def add(self, settled: Settle, now: float) -> None:
        for task, done in zip(settled.tasks, settled.results, strict=True):
            if len(self._spans) >= MAX_CALLS:
                self.dropped += 1
            elif task.lane is not None:
                node = task.lane.node.id
                self._spans.append(
                    _Span(
                        node=node,
                        pid=done.pid,
                        started_at=done.started_at,
                        seconds=done.seconds,
                        title=task.values[0].title,
                        actor=task.terms.actor,
                        items=done.items,
                        attempt=task.call.attempt,
                        raised=done.outcome is Outcome.RAISED,
                        queued_at=task.queued_at,
                    )
                )
                # The result that came back quickest says best how the two clocks differ.
                offset = now - done.started_at - done.seconds
                self._offsets[node] = min(offset, self._offsets.get(node, offset))

    def write(self, file: IO[bytes]) -> None:
        file.write(b'{"traceEvents":[')
        for number, event in enumerate(self._events()):
            file.write(b",\n" * bool(number) + msgspec.json.encode(event))
        file.write(b"]}\n")

    def _events(self) -> Iterator[dict[str, Any]]:
        """A node is shown as a process, and each of its workers as a thread."""
        self._spans.sort(key=lambda span: (span.node, span.pid, span.started_at))
        rows = itertools.count(len(self._offsets) + 1)
        for process, (node, spans) in enumerate(itertools.groupby(self._spans, _node), 1):
            yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": node}}
            for pid, own in itertools.groupby(spans, lambda span: span.pid):
                free_at: list[tuple[float, int]] = []  # An actor's calls may overlap.
                for span in own:
                    if free_at and free_at[0][0] <= span.started_at:
                        row = heapq.heappop(free_at)[1]
                    else:
                        place = {"pid": process, "tid": (row := next(rows))}
                        name = {"name": f"{span.actor or 'worker'} {pid}"}
                        yield {"ph": "M", "name": "thread_name", **place, "args": name}
                    heapq.heappush(free_at, (span.started_at + span.seconds, row))
                    yield {"ph": "X", "pid": process, "tid": row, **self._slice(span)}

    def _slice(self, span: _Span) -> dict[str, Any]:
        started_at = span.started_at + self._offsets[span.node]
        # An item's error is among its chunk's results, which are not opened here.
        details = {"items": span.items} if span.items else {"raised": span.raised}
        waited_s = round(max(0.0, started_at - span.queued_at), 6)
        began_at = max(started_at, self._began_at)  # It may have been running already.
        return {
            "name": span.title,
            "ts": round((began_at - self._began_at) * _US, 3),
            "dur": round(max(0.0, started_at + span.seconds - began_at) * _US, 3),
            "args": details | {"attempt": span.attempt, "waited_s": waited_s},
        }


def _node(span: _Span) -> str:
    return span.node
