"""What the commands have in common."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ebbtide.model.overview import MAX_ROWS, Overview
from ebbtide.wire import tokens
from ebbtide.wire.addresses import DEFAULT_PORT

if TYPE_CHECKING:
    from ebbtide.client.session import Session

DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
Address = Annotated[
    str,
    Option(
        envvar=tokens.ADDRESS_VARIABLE,
        metavar="HOST:PORT",
        help="The head's. Separate several by commas.",
    ),
]
StateDir = Annotated[
    Path | None,
    Option(help="The head's folder, with its token. Default: the user's state folder."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Rows = Annotated[int, Option(min=1, max=MAX_ROWS, help="The most rows to show of each list.")]

# A command that only asks is mostly imports, which should not be interrupted by collections.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def examples(*commands: str) -> str:
    """For the end of a command's help. The backspace keeps the lines from being reflowed."""
    return "\b\nExamples:\n" + "\n".join(f"  ebbtide {command}" for command in commands)


def group(text: str, *commands: str) -> typer.Typer:
    return typer.Typer(
        help=text, epilog=examples(*commands), no_args_is_help=True, rich_markup_mode=None
    )


def connect(address: str, state_dir: Path | None, cluster: str | None = None) -> "Session":
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from ebbtide.api.virtual_clusters import checked_cluster
    from ebbtide.client.session import Session

    cluster = None if cluster in (None, "default") else checked_cluster(cluster)
    return Session(address, tokens.find(state_dir), pickles=False, cluster=cluster)


def ask(address: str, state_dir: Path | None, kind: Any, *question: Any) -> Any:
    return connect(address, state_dir).ask(kind, *question).result()


def overview(address: str, state_dir: Path | None, rows: int, match: str = "") -> Overview:
    from ebbtide.model.messages import GetOverview

    found: Overview = ask(address, state_dir, Overview, GetOverview, rows, False, match)
    return found


def pairs(texts: list[str] | None, option: str, convert: Any, form: str = "NAME=VALUE") -> Any:
    try:
        found = {key: convert(value) for key, value in (text.split("=", 1) for text in texts or ())}
    except ValueError:
        raise typer.BadParameter(f"expected {form}, not {texts}", param_hint=option) from None
    if len(found) < len(texts or ()):
        raise typer.BadParameter(f"a name is given twice in {texts}", param_hint=option)
    return found
