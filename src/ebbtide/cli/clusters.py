"""`ebbtide cluster`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ebbtide.cli import options
from ebbtide.cli.options import DEFAULT_ADDRESS, Address, Json, Rows, StateDir, examples
from ebbtide.model.overview import ClusterSummary
from ebbtide.model.virtual import RECLAIM_S

if TYPE_CHECKING:
    from ebbtide.api.virtual_clusters import VirtualClusters

app = options.group(
    "Split the cluster among teams.", "cluster create risk --nodes batch=2:8", "cluster list"
)

_NODES = Option(metavar="TYPE=GUARANTEE[:LIMIT]", help="Such as batch=2:8. Repeatable.")
_RECLAIM = Option(min=0, help="Seconds that borrowers get to finish.")


@app.command(
    epilog=examples(
        "cluster create risk --nodes batch=2:8",
        "cluster create ml --nodes gpu=4 --nodes batch=0:20 --lend",
    )
)
def create(
    name: str,
    nodes: Annotated[list[str], _NODES],
    divisible: Annotated[bool, Option("--divisible", help="Give each job its own nodes.")] = False,
    lend: Annotated[bool, Option("--lend", help="Lend idle guaranteed nodes.")] = False,
    reclaim_deadline: Annotated[float, _RECLAIM] = RECLAIM_S,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Make a virtual cluster."""
    clusters = _clusters(address, state_dir)
    _show(clusters.create(name, _quotas(nodes), divisible, lend, reclaim_deadline), json)


@app.command(
    epilog=examples(
        "cluster update risk --nodes batch=1:4 --deadline 600", "cluster update ml --no-lend"
    )
)
def update(
    name: str,
    nodes: Annotated[list[str] | None, _NODES] = None,
    revision: Annotated[int | None, Option(help="Refuse unless this is current.")] = None,
    lend: Annotated[bool | None, Option(help="Lend idle guaranteed nodes.")] = None,
    reclaim_deadline: Annotated[float | None, _RECLAIM] = None,
    deadline: Annotated[
        float | None, Option(min=0, help="Seconds after which calls on leaving nodes are cut off.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Change one. --nodes replaces all its guarantees and limits."""
    quotas, clusters = _quotas(nodes) if nodes else None, _clusters(address, state_dir)
    changed = clusters.update(
        name, quotas, revision, lend=lend, reclaim_deadline=reclaim_deadline, deadline=deadline
    )
    _show(changed, json)


@app.command(epilog=examples("cluster get risk --json"))
def get(
    name: str, address: Address = DEFAULT_ADDRESS, state_dir: StateDir = None, json: Json = False
) -> None:
    """Show one."""
    _show(_clusters(address, state_dir).get(name), json)


@app.command("list", epilog=examples("cluster list", "cluster list --json"))
def list_all(
    rows: Rows = 50,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Show them all."""
    _show(_clusters(address, state_dir).list(), json, rows)


@app.command(epilog=examples("cluster remove risk", "cluster remove risk --force"))
def remove(
    name: str,
    force: Annotated[bool, Option("--force", help="End whatever is in it.")] = False,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
) -> None:
    """Give its nodes back."""
    _clusters(address, state_dir).remove(name, force)
    print(f"Removed {name}.")


def _clusters(address: str, state_dir: Path | None) -> "VirtualClusters":
    from ebbtide.api.virtual_clusters import VirtualClusters

    return VirtualClusters(options.connect(address, state_dir))


def _quotas(texts: list[str]) -> Any:
    def quota(text: str) -> tuple[int, int]:
        guarantee, _, limit = text.partition(":")
        return int(guarantee), int(limit or guarantee)

    return options.pairs(texts, "--nodes", quota, "TYPE=GUARANTEE:LIMIT")


def _show(found: Any, json: bool, rows: int = 1) -> None:
    from ebbtide.cli import render, terminal

    if json:
        terminal.as_json(found)
    else:
        listing = found if isinstance(found, list) else [found]
        first = [ClusterSummary.of(cluster) for cluster in listing[:rows]]
        terminal.show(render.clusters(first, len(listing), "No virtual clusters."))
