"""All the commands. Each imports what it needs when it runs, so that all start quickly."""

from typing import Annotated

import typer

import ebbtide
from ebbtide.cli import access, clusters, daemons, jobs, simulate, watching
from ebbtide.cli.options import examples

app = typer.Typer(
    help="Run and inspect an ebbtide cluster.",
    epilog=examples("head", "node --cpu 4", "top", "why", "job submit --help"),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(ebbtide.__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


app.add_typer(daemons.app)
app.add_typer(watching.app)
app.add_typer(clusters.app, name="cluster")
app.add_typer(jobs.app, name="job")
app.add_typer(access.app, name="token")
app.add_typer(simulate.app, name="simulate")
