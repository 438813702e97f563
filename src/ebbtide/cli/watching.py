"""The commands that look at a cluster, and `drain`."""

from typing import Annotated

import typer
from typer import Argument, Option

from ebbtide.cli.options import DEFAULT_ADDRESS, Address, Json, StateDir, ask

app = typer.Typer()


@app.command()
def status(
    address: Address = DEFAULT_ADDRESS, state_dir: StateDir = None, json: Json = False
) -> None:
    """Show the nodes, and what is waiting and why."""
    from ebbtide.cli import render
    from ebbtide.model.messages import GetStatus
    from ebbtide.model.status import Status

    answer = ask(address, state_dir, Status, GetStatus)
    (render.as_json if json else render.status)(answer)


@app.command()
def drain(
    node: Annotated[str, Argument(help="The node's id, as status shows it.")],
    deadline: Annotated[
        float | None, Option(min=0, help="Seconds after which running calls are cut off.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Empty a node without losing work, and stop it. Returns when it has left."""
    from ebbtide.cli import render
    from ebbtide.model.messages import DrainNode
    from ebbtide.model.status import DrainReport

    report = ask(address, state_dir, DrainReport, DrainNode, node, deadline)
    (render.as_json if json else render.drain)(report)
