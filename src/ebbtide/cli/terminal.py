"""The one way to the terminal. Names come from other users, so none may carry a control code."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ebbtide.api.logs import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

MOST_CELL_CHARACTERS = 1000  # A name or a command can be of any length. --json has all of it.
_BEYOND_ASCII = re.compile("[^\0-~]+")


class Listing(NamedTuple):
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    total: int = 0  # If these rows are only the first.
    otherwise: str = ""  # What to say if there are none.
    counted: bool = True  # Whether the number of rows left out is known.

    def first(self, count: int) -> "Listing":
        return self._replace(rows=self.rows[:count], total=max(self.total, len(self.rows)))


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def say(text: str, stderr: bool = False) -> None:
    print(printable(text), file=sys.stderr if stderr else sys.stdout)


def as_json(value: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    if not text.isascii() or "\x7f" in text:  # JSON itself escapes only the codes below space.
        text = _BEYOND_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
    print(text)


def console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def show(*parts: Listing | list[str]) -> None:
    """Listings and runs of lines, with a blank line between them."""
    screen, blocks = console(), []
    for part in parts:
        with screen.capture() as captured:
            for piece in draw(part, screen.width):
                screen.print(piece)
        blocks.append("\n".join(line.rstrip() for line in captured.get().splitlines()))
    print("\n\n".join(filter(None, blocks)))


def draw(part: Listing | list[str], width: int, wrap: bool = True) -> Iterable["RenderableType"]:
    """Without `wrap`, each row is cut to one line."""
    from rich.table import Column, Table
    from rich.text import Text

    def text(value: str) -> Text:
        whole = printable(shorten(value, MOST_CELL_CHARACTERS))
        return Text(whole, no_wrap=not wrap, overflow="fold" if wrap else "ellipsis")

    if isinstance(part, list):
        yield from map(text, part)
    elif part.rows:
        used = [n for n in range(len(part.headings)) if any(row[n] for row in part.rows)]
        table = Table(*(Column(part.headings[n]) for n in used), box=None, pad_edge=False)
        for row in part.rows:
            table.add_row(*(text(row[n]) for n in used))
        # Ids are for copying, so they stay whole unless they would crowd out the rest.
        table.columns[0].no_wrap = max(text(r[used[0]]).cell_len for r in part.rows) < width // 2
        yield table
        if part.counted and part.total > len(part.rows):
            yield Text(f"and {part.total - len(part.rows):,} more", style="dim")
    elif part.otherwise:
        yield text(part.otherwise)
