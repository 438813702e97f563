"""The commands that look at a cluster, and `drain`."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from ebbtide.cli.options import (
    DEFAULT_ADDRESS,
    Address,
    Json,
    Rows,
    StateDir,
    ask,
    connect,
    examples,
    overview,
)

app = typer.Typer()

Match = Annotated[
    str,
    Option(
        metavar="TEXT", help="List only nodes with this in their id, state, cluster or version."
    ),
]


@app.command(epilog=examples("status", "status --match draining --rows 100", "status --json"))
def status(
    rows: Rows = 10,
    match: Match = "",
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Show totals, nodes, actors, groups, jobs and what waits. --json has every row."""
    from ebbtide.cli import render, terminal
    from ebbtide.model.messages import GetStatus
    from ebbtide.model.status import Status

    if json and match:
        raise typer.BadParameter("--json lists every node; try `why --json`", param_hint="--match")
    if json:
        return terminal.as_json(ask(address, state_dir, Status, GetStatus))
    cluster = overview(address, state_dir, rows, match)
    return terminal.show(
        render.totals(cluster),
        render.tallies(cluster).first(rows),
        render.managers(cluster.managers).first(rows),
        render.nodes(cluster),
        render.actors(cluster),
        render.groups(cluster),
        render.clusters(cluster.virtual_clusters, cluster.counts["virtual_clusters"]),
        render.jobs(cluster.jobs, cluster.counts["jobs"]),
        render.waiting(cluster),
    )


@app.command(epilog=examples("top", "top --interval 5 --match gpu", "top --json"))
def top(
    interval: Annotated[float, Option(min=0.1, max=3600, help="Seconds between frames.")] = 1.0,
    rows: Rows = 10,
    match: Match = "",
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Watch the cluster until Ctrl-C.

    It fills the screen. With --json, or not on a terminal, it prints one frame of --rows rows.
    """
    from ebbtide.cli import live, render, terminal
    from ebbtide.model.messages import GetOverview
    from ebbtide.model.overview import Overview

    if not json and sys.stdout.isatty() and terminal.console().is_interactive:
        session = connect(address, state_dir)
        return live.watch(lambda n: session.ask(Overview, GetOverview, n, False, match), interval)
    cluster = overview(address, state_dir, rows, match)
    if json:
        return terminal.as_json(cluster)
    parts = (part.first(rows) for part in live.listings(cluster))
    return terminal.show(render.totals(cluster), *parts)


@app.command(epilog=examples("why", "why --match draining", "why job-5e1f07c2", "why --json"))
def why(
    name: Annotated[
        str | None,
        Argument(help="The id or name of one node, actor, group, job or virtual cluster."),
    ] = None,
    rows: Rows = 20,
    match: Match = "",
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Say why work waits, and why nodes have not left."""
    from ebbtide.cli import reasons, render, terminal

    if name is not None:
        found = reasons.of_one(connect(address, state_dir), name)
        return terminal.as_json(found) if json else terminal.say(found.reason)
    cluster = overview(address, state_dir, rows, match)
    held = reasons.held_up(cluster)
    if json:
        nodes = [reasons.Reason(stay.node.id, "node", stay.reason) for stay in cluster.nodes]
        counts = {key: cluster.counts[key] for key in ("waiting", "nodes")}
        whole = {"waiting": cluster.waiting, "held_up": held, "nodes": nodes, "counts": counts}
        return terminal.as_json(whole)
    others = terminal.Listing(("Held up", "Kind", "Why"), [(r.id, r.kind, r.reason) for r in held])
    waiting = render.waiting(cluster, "") if held else render.waiting(cluster)
    return terminal.show(waiting, others.first(rows), render.stays(cluster))


@app.command(epilog=examples("drain batch-3fa9c1d2", "drain batch-3fa9c1d2 --deadline 60"))
def drain(
    node: Annotated[str, Argument(help="The node's id, as status shows it.")],
    deadline: Annotated[
        float | None,
        Option(min=0, help="Seconds after which calls, actors and jobs still there are ended."),
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Empty a node without losing work, and stop it. Returns when it has left.

    Meanwhile it says on standard error what the node waits for.
    """
    from ebbtide.cli import reasons, render, terminal
    from ebbtide.model.messages import DrainNode
    from ebbtide.model.status import DrainReport

    session = connect(address, state_dir)
    drained = session.ask(DrainReport, DrainNode, node, deadline)
    for reason in reasons.while_draining(session, node, drained):
        terminal.say(f"Waiting: {reason}", stderr=True)
    report = drained.result()
    terminal.as_json(report) if json else terminal.say(render.drain(report))
