"""Clients' uploaded code, kept by content for the nodes that ask for it."""

import hashlib
from collections.abc import Collection

from ebbtide.model.errors import Refused
from ebbtide.model.messages import MAX_UPLOAD_BYTES
from ebbtide.model.resources import format_size

MAX_TOTAL_BYTES = 8 * MAX_UPLOAD_BYTES
MAX_UPLOADS = 1024


class Uploads:
    def __init__(self, archives: dict[str, bytes]) -> None:
        self.archives = archives  # The least recently wanted first.
        self.changed: set[str] = set()

    def has(self, digest: str) -> bool:
        if digest in self.archives:
            self.archives[digest] = self.archives.pop(digest)
        return digest in self.archives

    def add(self, digest: str, archive: bytes, in_use: Collection[str | None]) -> None:
        if len(archive) > MAX_UPLOAD_BYTES or hashlib.sha256(archive).hexdigest() != digest:
            raise Refused("the upload is too large, or does not match its digest")
        spare = [old for old in reversed(self.archives) if old not in in_use]
        while (
            len(self.archives) >= MAX_UPLOADS
            or len(archive) + sum(map(len, self.archives.values())) > MAX_TOTAL_BYTES
        ):
            if not spare:
                limit = f"{MAX_UPLOADS:,} uploads, or {format_size(MAX_TOTAL_BYTES)}"
                raise Refused(f"the head has reached its limit of {limit}, and all are in use")
            self.changed.add(spare[-1])
            del self.archives[spare.pop()]
        self.archives[digest] = archive
        self.changed.add(digest)
