"""The open sessions, since `soamapi` has no listing: an empty file NODE.SESSION for each.

The client script makes each file, before it sends the task. It can finish doing so after its
manager has been killed.
"""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ebbtide.providers.base import LaunchRefused, Site
from ebbtide.wire import tokens


class Entry(NamedTuple):
    node: str
    session: str


class Journal:
    def __init__(self, root: Path | None, application: str, site: Site) -> None:
        root = root or tokens.state_folder(None) / "symphony"
        self.folder = root / quote(application, safe="")  # Each numbers its own sessions.
        self._site = site

    def prepare(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchRefused(f"cannot make the journal {self.folder}: {error}") from None
        if not os.access(self.folder, os.W_OK):
            raise LaunchRefused(f"cannot write to the journal {self.folder}")

    def entries(self) -> list[Entry]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        parts = (name.partition(".") for name in names)
        return [
            Entry(node, session)
            for node, _, session in parts
            if session.isalnum() and self._site.owns(node)
        ]

    def of(self, node: str) -> list[Entry]:
        return [entry for entry in self.entries() if entry.node == node]

    def remove(self, entry: Entry) -> None:
        (self.folder / f"{entry.node}.{entry.session}").unlink(missing_ok=True)
