"""What the commands print."""

import shlex
from collections.abc import Sequence

import msgspec

from ebbtide.model.resources import MEMORY, format_size
from ebbtide.model.status import DrainReport, Job, Manager, Node, Status, Token, VirtualCluster


def as_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def figures(found: dict[str, float | list[float]]) -> None:
    for name, value in found.items():
        numbers = value if isinstance(value, list) else [value]
        print(f"{name:24}", *(f"{n:,.2f}" if isinstance(n, float) else f"{n:,}" for n in numbers))


def drain(report: DrainReport) -> None:
    print(
        f"{report.node} left after {report.seconds:.1f} s. Calls finished: {report.finished}, "
        f"handed back: {report.handed_back}, interrupted: {report.interrupted}. "
        f"Actors moved: {report.moved}."
    )


def tokens(listing: list[Token]) -> None:
    rows = [(t.name, t.role, f"{t.weight:g}", t.virtual_cluster or "") for t in listing]
    _table(("Name", "Role", "Weight", "Confined to"), rows)


def clusters(listing: list[VirtualCluster], otherwise: str = "") -> None:
    def notes(cluster: VirtualCluster) -> str:
        found = ["divisible"] * cluster.divisible + ["lends"] * cluster.lend
        found += [f"{len(cluster.lent)} lent"] * bool(cluster.lent)
        found += [f"{len(cluster.borrowed)} borrowed"] * bool(cluster.borrowed)
        found += (f"{count} {kind} short" for kind, count in cluster.shortfall.items())
        return ", ".join(found) + f": {cluster.reason}" * bool(cluster.reason)

    def quotas(cluster: VirtualCluster) -> str:
        return ", ".join(f"{kind} {low} to {high}" for kind, (low, high) in cluster.nodes.items())

    rows = [(c.name, str(len(c.members)), quotas(c), str(c.revision), notes(c)) for c in listing]
    _table(("Virtual cluster", "Nodes", "Limits", "Revision", "Notes"), rows, otherwise)


def jobs(listing: list[Job], otherwise: str = "") -> None:
    rows = [
        (job.id, job.user, job.state.value, shlex.join(job.command), job.reason) for job in listing
    ]
    _table(("Job", "User", "State", "Command", "Why"), rows, otherwise)


def status(cluster: Status) -> None:
    _table(
        ("Node", "State", "Cluster", "Free", "Labels"),
        [
            (
                n.id,
                n.state.value,
                n.virtual_cluster or "",
                _free(n),
                " ".join(f"{k}={v}" for k, v in n.labels.items()),
            )
            for n in cluster.nodes
        ],
        "No nodes.",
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
    clusters(cluster.virtual_clusters)
    jobs(cluster.jobs)
    _table(
        ("Waiting", "For", "Why"),
        [(f"{work.count:,}", f"{work.seconds:.0f} s", work.reason) for work in cluster.waiting],
        "Nothing is waiting.",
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


def _table(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]], otherwise: str = "") -> None:
    if not rows:
        return print(otherwise) if otherwise else None
    from rich.console import Console
    from rich.table import Column, Table

    used = [n for n in range(len(headings)) if any(row[n] for row in rows)]
    table = Table(*(Column(headings[n], overflow="fold") for n in used), box=None, pad_edge=False)
    table.columns[0].no_wrap = True  # Ids are for copying.
    for row in rows:
        table.add_row(*(row[n] for n in used))
    return Console(markup=False, emoji=False, highlight=False).print(table, "")
