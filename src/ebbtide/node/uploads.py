"""Which uploads a node has. Each is fetched from the head once, by its digest."""

from collections.abc import Collection

from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, Command, Send
from ebbtide.node.records import Discard, Unpack

MAX_UNUSED = 16


class Uploads:
    def __init__(self, commands: list[Command]) -> None:
        self._commands = commands
        self._wanted: dict[str, None] = {}
        self._unpacking: set[str] = set()
        self._present: dict[str, None] = {}

    def ready(self, digest: str | None) -> bool:
        """If it is not, it is sent for."""
        if digest is None or digest in self._present:
            return True
        if digest not in self._wanted and digest not in self._unpacking:
            self._wanted[digest] = None
            self._commands.append(Send(HEAD, m.Fetch(digest)))
        return False

    def ask_again(self) -> None:
        self._commands += (Send(HEAD, m.Fetch(digest)) for digest in self._wanted)

    def arrived(self, upload: m.Upload) -> None:
        if upload.digest in self._wanted:
            del self._wanted[upload.digest]
            self._unpacking.add(upload.digest)
            self._commands.append(Unpack(upload.digest, upload.archive or b""))

    def clear(self) -> None:
        self._commands += map(Discard, self._present)
        self._present.clear()

    def unpacked(self, digest: str, in_use: Collection[str | None]) -> None:
        self._unpacking.remove(digest)
        for old in [old for old in self._present if old not in in_use][:-MAX_UNUSED]:
            del self._present[old]
            self._commands.append(Discard(old))
        self._present[digest] = None
