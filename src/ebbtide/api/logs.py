"""The log of a head, node or manager: a line on standard error for each record."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Literal

from ebbtide.model.errors import EbbtideError

Format = Literal["text", "json"]
Level = Literal["debug", "info", "warning", "error"]

log = logging.getLogger("ebbtide")


def printable(text: str) -> str:
    """With control codes, and the marks that reverse text, spelled out as Python writes them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """A reason from a provider or a peer can neither forge a line nor steer the terminal."""
        return printable(super().formatMessage(record))


def _formatter(form: Format) -> logging.Formatter:
    if form == "text":
        return _TextFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")
    from pythonjsonlogger.json import JsonFormatter

    names = {"levelname": "level", "name": "logger"}
    return JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp=True)


@contextlib.contextmanager
def to_stderr(form: Format, level: Level) -> Iterator[None]:
    """In JSON, the error that ends the block is a record too, and the process exits."""
    root, handler = logging.getLogger(), logging.StreamHandler()
    handler.setFormatter(_formatter(form))

    def undo() -> None:
        root.removeHandler(handler)
        root.setLevel(logging.WARNING)
        log.setLevel(logging.NOTSET)

    root.addHandler(handler)
    log.setLevel(level.upper())
    # Other libraries stay at warnings, since their debug records quote requests, secrets and all.
    root.setLevel(max(logging.WARNING, log.level))
    os.register_at_fork(after_in_child=undo)  # A node's workers leave logging to their tasks.
    try:
        yield
    except (EbbtideError, ValueError, OSError) as error:
        if form == "text":
            raise
        log.error("%s", error)
        raise SystemExit(1) from None
    finally:
        undo()
