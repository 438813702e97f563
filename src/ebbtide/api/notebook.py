"""Clients, clusters and groups as Jupyter shows them.

Showing a thing never raises and never waits long. Notebooks get shared, so no token goes into one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from ebbtide.model import messages as m
from ebbtide.model.errors import EbbtideError
from ebbtide.model.overview import Overview, format_amount

if TYPE_CHECKING:
    from ebbtide.client.session import Session

PATIENCE_S = 1.0
MOST_ROWS = 10
_LEFT = 'style="text-align: left"'  # Jupyter aligns cells to the right, which suits only numbers.


def cluster(title: str, session: Session) -> str:
    found = _ask(session, Overview, m.GetOverview, MOST_ROWS)
    if not isinstance(found, Overview):
        return _card(title, _line(found))
    now = found.now
    resources = [
        (name, *(format_amount(name, of.get(name, 0)) for of in (now.used, now.total, now.wanted)))
        for name in now.total | now.wanted
    ]
    nodes = [(t.type, t.state, t.virtual_cluster or "default", t.nodes) for t in found.tallies]
    waiting = [(f"{w.count:,}", f"{w.seconds:.0f} s", w.reason) for w in found.waiting]
    return _card(
        title,
        _table(("Node type", "State", "Virtual cluster", "Nodes"), nodes) or _line("No nodes."),
        _table(("Resource", "In use", "Total", "Wanted"), resources),
        _table(("Waiting", "For", "Why"), waiting, found.counts["waiting"]),
    )


def group_state(session: Session | None, group: str) -> str:
    if session is None:
        return "This copy has not yet been in touch with the head."
    return str(_ask(session, str, m.WhyResident, group))


def group(
    title: str, state: str, bundles: Sequence[Mapping[str, float]], nodes: Sequence[str | None]
) -> str:
    def resources(bundle: Mapping[str, float]) -> str:
        return ", ".join(f"{name} {format_amount(name, n)}" for name, n in bundle.items())

    rows = [
        (number, resources(bundle), node or "")
        for number, (bundle, node) in enumerate(zip(bundles, nodes, strict=False))
    ]
    return _card(title, _line(state), _table(("Bundle", "Resources", "Node"), rows))


def _ask(session: Session, kind: type, question: Callable[..., m.Question], *fields: Any) -> Any:
    """The answer, or a sentence on why there is none."""
    try:
        return session.ask(kind, question, *fields).result(PATIENCE_S)
    except TimeoutError:
        return f"The head has not answered within {PATIENCE_S:g} s."
    except EbbtideError as error:
        return f"Cut off: {error}."
    except RuntimeError:
        return "Closed."


def _card(title: str, *parts: str) -> str:
    # The classes keep MathJax 2 and 3 from typesetting names that have dollar signs.
    heading = f"<strong>{escape(title.removeprefix('<').removesuffix('>'))}</strong>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{"".join(parts)}</div>'


def _line(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(headings: Iterable[str], rows: Sequence[Iterable[object]], total: int = 0) -> str:
    def row(tag: str, cells: Iterable[object]) -> str:
        return f"<tr>{''.join(f'<{tag} {_LEFT}>{escape(str(c))}</{tag}>' for c in cells)}</tr>"

    if not rows:
        return ""
    body = "".join(row("td", cells) for cells in rows[:MOST_ROWS])
    more = max(total, len(rows)) - MOST_ROWS
    table = f"<table><thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>"
    return table + _line(f"and {more:,} more") * (more > 0)
