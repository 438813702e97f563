"""What the commands print."""

import msgspec

from ebbtide.model.resources import MEMORY, format_size
from ebbtide.model.status import DrainReport, Manager, Node, Status, Token


def as_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def drain(report: DrainReport) -> None:
    print(
        f"{report.node} left after {report.seconds:.1f} s. Calls finished: {report.finished}, "
        f"handed back: {report.handed_back}, interrupted: {report.interrupted}. "
        f"Actors moved: {report.moved}."
    )


def tokens(listing: list[Token]) -> None:
    _table(("Name", "Role"), [(token.name, token.role) for token in listing])


def status(cluster: Status) -> None:
    if not cluster.nodes:
        print("No nodes.")
    _table(
        ("Node", "State", "Free", "Labels"),
        [
            (n.id, n.state.value, _free(n), " ".join(f"{k}={v}" for k, v in n.labels.items()))
            for n in cluster.nodes
        ],
    )
    _table(
        ("Node type", "Nodes", "Limits", "Trouble"),
        [
            (pool.name, str(pool.nodes), f"{pool.min_nodes} to {pool.max_nodes}", _trouble(pool))
            for pool in cluster.managers
        ],
    )
    _table(("Actor", "State"), [(actor.title, actor.state) for actor in cluster.actors])
    _table(("Group", "State"), [(group.id, group.state) for group in cluster.groups])
    if not cluster.waiting:
        print("Nothing is waiting.")
    _table(
        ("Waiting", "For", "Why"),
        [(f"{work.count:,}", f"{work.seconds:.0f} s", work.reason) for work in cluster.waiting],
    )


def _trouble(pool: Manager) -> str:
    return (pool.error or pool.delay or "") if pool.connected else "its manager is not connected"


def _free(node: Node) -> str:
    return ", ".join(
        f"{format_size(node.free[name])}/{format_size(total)}"
        if name == MEMORY
        else f"{node.free[name]:g}/{total:g} {name}"
        for name, total in node.total.items()
    )


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    if not rows:
        return
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(text, overflow="fold") for text in headings), box=None, pad_edge=False)
    table.columns[0].no_wrap = True  # Ids are for copying.
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table, "")
