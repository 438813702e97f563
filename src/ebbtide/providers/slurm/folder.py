"""The folder that the manager shares with the compute nodes: a token file and a log for each node.

Its calls block, and on a network file system they can block for long.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# How long a file with no job is kept. No launch takes so long that its job could still appear.
KEEP_S = {".token": 900, ".log": 7 * 86400}
SWEEP_EVERY_S = 900
LOG_TAIL_BYTES = 400


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._sweep_at = 0.0

    def token_file(self, node: str) -> Path:
        return self.path / f"{node}.token"

    def log(self, node: str) -> Path:
        return self.path / f"{node}.log"

    def prepare(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.path.stat()
        # Whoever can replace a token file chooses a job's environment, and so what it runs.
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"{self.path} must be yours, and writable by nobody else")

    def write_secrets(self, node: str, secrets: dict[str, str]) -> None:
        self.prepare()
        # Mode 0600 from the start, and whole or absent for a job of an earlier attempt.
        descriptor, draft = tempfile.mkstemp(".token", f"{node}.", self.path)
        with open(descriptor, "wb") as file:
            file.writelines(os.fsencode(f"{name}={text}\0") for name, text in secrets.items())
        os.replace(draft, self.token_file(node))

    def clear(self, node: str) -> None:
        """A log that says something is kept."""
        self.token_file(node).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if not self.log(node).stat().st_size:
                self.log(node).unlink()

    def sweep(self, abandoned: Callable[[str], bool]) -> None:
        """Remove old logs, and the token files of jobs that went with no `clear`."""
        if time.monotonic() < self._sweep_at:
            return
        self._sweep_at = time.monotonic() + SWEEP_EVERY_S
        for file in self.path.glob("*"):
            if file.suffix in KEEP_S and abandoned(file.name.partition(".")[0]):
                with contextlib.suppress(OSError):
                    if time.time() - file.stat().st_mtime > KEEP_S[file.suffix]:
                        file.unlink()

    def last_words(self, node: str) -> str:
        try:
            with self.log(node).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
                line = log.read(LOG_TAIL_BYTES).strip().rpartition(b"\n")[2]
        except OSError:
            return ""
        return f"{line.decode(errors='replace')} (from {self.log(node)})" if line else ""
