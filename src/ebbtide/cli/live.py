"""The screen of `ebbtide top`."""

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ebbtide.cli import render, terminal
from ebbtide.cli.terminal import Listing
from ebbtide.model.overview import MAX_ROWS, Overview

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from ebbtide.client.future import Future

_PATIENCE_S = 2.0  # After this, the screen says that its figures are old.
_FRAME_LINES = 2  # Of each listing: its headings, and "and N more".


def listings(cluster: Overview) -> list[Listing]:
    return [
        render.tallies(cluster),
        render.waiting(cluster),
        render.managers([pool for pool in cluster.managers if render.trouble(pool)]),
        render.stays(cluster),
        render.jobs([job for job in cluster.jobs if not job.state.final]),
        render.events(cluster),
    ]


def watch(ask: Callable[[int], "Future[Overview]"], interval_s: float) -> None:
    """Redraw until Ctrl-C. There is one question at a time, however slow the head is."""
    from rich.live import Live

    screen, cluster = terminal.console(), None
    live = Live(console=screen, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        while True:
            answer, asked_at = ask(min(screen.height, MAX_ROWS)), time.monotonic()
            while not answer.done():
                try:
                    answer.exception(_PATIENCE_S)
                except TimeoutError:
                    note = f"The head has not answered for {time.monotonic() - asked_at:.0f} s."
                    live.update(_frame(screen, cluster, [note]), refresh=True)
            cluster = answer.result()
            live.update(_frame(screen, cluster, []), refresh=True)
            time.sleep(interval_s)


def _frame(screen: "Console", cluster: Overview | None, notes: list[str]) -> "RenderableType":
    from rich.console import Group

    lines = notes + (render.totals(cluster) if cluster else [])
    parts = _fit(listings(cluster), screen.height - len(lines)) if cluster else []
    pieces = list(terminal.draw(lines, screen.width, wrap=False))
    for part in parts:
        pieces += terminal.draw(part, screen.width, wrap=False)
    return Group(*pieces)


def _fit(parts: list[Listing], height: int) -> list[Listing]:
    """Cut the longest, until all fit. On a screen too low for that, the last ones fall off."""

    def lines(part: Listing, most: int) -> int:
        return min(len(part.rows), most) + _FRAME_LINES if part.rows else bool(part.otherwise)

    fitting = (n for n in range(height, 1, -1) if sum(lines(p, n) for p in parts) <= height)
    most = next(fitting, 1)
    return [part.first(most) for part in parts]
