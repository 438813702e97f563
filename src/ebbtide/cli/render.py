"""Each kind of thing as lines or rows of text."""

import shlex
from collections.abc import Mapping

from ebbtide.cli.terminal import Listing, shorten
from ebbtide.model.overview import ClusterSummary, Overview, Tally, format_amount
from ebbtide.model.resources import CPU, GPU, MEMORY
from ebbtide.model.status import DrainReport, Job, Manager, Node, Token

_TITLES = {CPU: "CPU", GPU: "GPU", MEMORY: "Memory"}
_BAR_CHARACTERS = 20
_NAME_CHARACTERS = 60


def figures(found: Mapping[str, float | list[float]]) -> None:
    for name, value in found.items():
        numbers = value if isinstance(value, list) else [value]
        print(f"{name:24}", *map(_figure, numbers))


def _figure(number: float) -> str:
    if isinstance(number, int):
        return f"{number:,}"
    return f"{number:,.2f}" if number >= 1 else f"{number:.3g}"


def drain(report: DrainReport) -> str:
    return (
        f"{report.node} left after {report.seconds:.1f} s. Calls finished: {report.finished}, "
        f"handed back: {report.handed_back}, interrupted: {report.interrupted}. "
        f"Actors moved: {report.moved}. Actors and jobs ended: {report.ended}."
    )


def tokens(listing: list[Token]) -> Listing:
    rows = [(t.name, t.role, f"{t.weight:g}", t.virtual_cluster or "") for t in listing]
    return Listing(("Name", "Role", "Weight", "Confined to"), rows)


def clusters(listing: list[ClusterSummary], total: int = 0, otherwise: str = "") -> Listing:
    def notes(cluster: ClusterSummary) -> str:
        found = ["divisible"] * cluster.divisible + ["lends"] * cluster.lend
        found += [f"{cluster.lent:,} lent"] * bool(cluster.lent)
        found += [f"{cluster.borrowed:,} borrowed"] * bool(cluster.borrowed)
        found += (f"short of {kind} by {count:,}" for kind, count in cluster.shortfall.items())
        return ", ".join(found) + f": {cluster.reason}" * bool(cluster.reason)

    def quotas(cluster: ClusterSummary) -> str:
        return ", ".join(f"{kind} {low} to {high}" for kind, (low, high) in cluster.nodes.items())

    rows = [(c.name, f"{c.members:,}", quotas(c), str(c.revision), notes(c)) for c in listing]
    headings = "Virtual cluster", "Nodes", "Limits", "Revision", "Notes"
    return Listing(headings, rows, total, otherwise)


def jobs(listing: list[Job], total: int = 0, otherwise: str = "") -> Listing:
    rows = [
        (j.id, j.user, j.state.value, shorten(shlex.join(j.command), _NAME_CHARACTERS), j.reason)
        for j in listing
    ]
    return Listing(("Job", "User", "State", "Command", "Why"), rows, total, otherwise)


def totals(cluster: Overview) -> list[str]:
    now, spent = cluster.now, cluster.spending
    counts = {"node": now.nodes, "active client": cluster.clients}
    counts |= {kind: n for kind in ("actor", "group") if (n := cluster.counts[f"{kind}s"])}
    listed = ", ".join(f"{n:,} {kind}{'s' * (n != 1)}" for kind, n in counts.items())
    place = f" in virtual cluster {cluster.virtual_cluster}" * bool(cluster.virtual_cluster)
    lines = [f"{listed}{place}. Up for {_duration(now.seconds)}."]
    if behind := cluster.other_versions:
        lines.append(f"The head runs {cluster.version}. Nodes with another version: {behind:,}.")
    for name, title in _TITLES.items():
        used, total, wanted = (of.get(name, 0) for of in (now.used, now.total, now.wanted))
        if total or wanted:
            bar = "|" * round(_BAR_CHARACTERS * used / total) if total else ""
            line = f"{title:6} [{bar:{_BAR_CHARACTERS}}] {_part(name, used, total) or 0} in use"
            lines.append(line + f", {format_amount(name, wanted)} wanted" * bool(wanted))
    if spent.node_seconds:
        idle = spent.idle_node_seconds / spent.node_seconds
        line = f"So far {spent.node_seconds / 3600:,.2f} node-hours, {idle:.0%} idle"
        cost = f"; cost {spent.cost:,.2f}, of which {spent.idle_cost:,.2f} idle"
        lines.append(f"{line}{cost * bool(spent.cost)}.")
    return lines


def tallies(cluster: Overview) -> Listing:
    def row(tally: Tally) -> tuple[str, ...]:
        used = (_part(n, tally.used.get(n, 0), tally.total.get(n, 0)) for n in (CPU, GPU))
        place = tally.type, tally.state.value, tally.virtual_cluster or ""
        return *place, f"{tally.nodes:,}", f"{tally.idle:,}", *used

    headings = "Node type", "State", "Cluster", "Nodes", "Idle", "CPU in use", "GPU in use"
    return Listing(headings, [row(tally) for tally in cluster.tallies])


def managers(listing: list[Manager]) -> Listing:
    rows = [
        (pool.name, f"{pool.nodes:,}", f"{pool.min_nodes:,} to {pool.max_nodes:,}", trouble(pool))
        for pool in listing
    ]
    return Listing(("Manager", "Nodes", "Limits", "Trouble"), rows)


def trouble(pool: Manager) -> str:
    return (pool.error or pool.delay or "") if pool.connected else "its manager is not connected"


def nodes(cluster: Overview) -> Listing:
    def row(node: Node) -> tuple[str, ...]:
        free = ", ".join(
            _part(name, node.free[name], total) + f" {name}" * (name != MEMORY)
            for name, total in sorted(node.total.items(), key=lambda item: item[0] == MEMORY)
            if total
        )
        labels = " ".join(f"{key}={value}" for key, value in node.labels.items())
        version = node.version if node.version and node.version != cluster.version else ""
        return node.id, node.state.value, node.virtual_cluster or "", free, labels, version

    rows = [row(stay.node) for stay in cluster.nodes]
    headings = "Node", "State", "Cluster", "Free", "Labels", "Other version"
    return Listing(headings, rows, cluster.counts["nodes"], "No nodes.")


def stays(cluster: Overview) -> Listing:
    rows = [(s.node.id, s.reason.removeprefix(f"{s.node.id} ")) for s in cluster.nodes]
    return Listing(("Node", "Why it has not left"), rows, cluster.counts["nodes"], "No nodes.")


def actors(cluster: Overview) -> Listing:
    rows = [(a.id, shorten(a.title, _NAME_CHARACTERS), a.state) for a in cluster.actors]
    return Listing(("Actor", "Class and name", "State"), rows, cluster.counts["actors"])


def groups(cluster: Overview) -> Listing:
    rows = [(group.id, group.state) for group in cluster.groups]
    return Listing(("Group", "State"), rows, cluster.counts["groups"])


def waiting(cluster: Overview, otherwise: str = "Nothing is waiting.") -> Listing:
    rows = [
        (asker(work.client), f"{work.count:,}", _duration(work.seconds), work.reason)
        for work in cluster.waiting
    ]
    return Listing(("Waiting", "Count", "For", "Why"), rows, cluster.counts["waiting"], otherwise)


def asker(owner: str) -> str:
    """The actor, group or job whose request this is, or else the user."""
    root, _, last = owner.rpartition("/")
    return last if last.startswith(("actor-", "group-", "job-")) else (root or last).split("@")[0]


def events(cluster: Overview) -> Listing:
    rows = [
        (event.node, _duration(cluster.now.seconds - event.seconds), event.action, event.reason)
        for event in cluster.events
    ]
    return Listing(("Latest changes", "Ago", "Became", "Why"), rows, counted=False)


def _part(name: str, some: float, total: float) -> str:
    return f"{format_amount(name, some)}/{format_amount(name, total)}" if total else ""


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"
