"""`client.jobs`: commands that run on the cluster, and outlive whoever submitted them."""

from __future__ import annotations

import builtins
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebbtide.api import actors
from ebbtide.model import messages as m
from ebbtide.model.resources import checked_count, checked_labels, checked_text
from ebbtide.model.status import Job, LogPiece

if TYPE_CHECKING:
    from ebbtide.client.session import Session


class Jobs:
    def __init__(self, session: Session, options: Mapping[str, Any], keeps: object = None) -> None:
        self._keeps = keeps  # The client, which ends if it is collected.
        self._session = session
        self._options = options

    def submit(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        folder: str | os.PathLike[str] | None = ".",
        nodes: Mapping[str, int] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Job:
        """Run a program, with no shell, in a copy of `folder`. The client's options apply to it.

        With `nodes`, such as `{"gpu": 2}`, the job has those to itself.
        """
        from ebbtide.api.runner import Runner
        from ebbtide.wire import archives

        if isinstance(command, str | bytes) or not command:
            raise TypeError(f'command must be a list such as ["python", "a.py"], not {command!r}')
        words = [checked_text(os.fspath(word)) for word in command]
        counts = {kind: checked_count(n, kind, least=1) for kind, n in dict(nodes or {}).items()}
        top = None if folder is None else Path(os.path.abspath(folder))
        if top is not None and not top.is_dir():
            raise NotADirectoryError(f"{top} is not a folder")
        digest, archive = archives.pack([top] if top else [])
        self._session.upload(digest, archive)
        name = f"job-{os.urandom(4).hex()}"
        options = {**self._options, "detached": True, "restarts": 0, "movable": False}
        arguments = name, words, top and top.name, checked_labels(env)
        info, *details = actors.order(self._session, options, Runner, arguments, {}, name)
        runner = m.CreateActor(0, info, *details)
        runner.recipe.environment.upload, runner.recipe.environment.path = digest, []
        self._session.ask(None, m.SubmitJob, runner, words, counts, time.time()).result()
        return self.get(name)

    def get(self, job: Job | str) -> Job:
        return self._list(_id(job))[0]

    def list(self) -> builtins.list[Job]:
        return self._list(None)

    def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """The job, once it has ended in any way."""
        ended: Job = self._session.ask(Job, m.AwaitJob, _id(job), False).result(timeout)
        return ended

    def stop(self, job: Job | str) -> Job:
        """Send it SIGTERM, and after 10 s SIGKILL. It returns once the job has ended."""
        self._session.ask(None, m.StopJob, _id(job)).result()
        return self.wait(job)

    def logs(self, job: Job | str, follow: bool = False) -> Iterator[bytes]:
        """Its output and errors, together. With `follow`, until it ends."""
        offset = 0
        while True:
            piece = self._session.ask(LogPiece, m.ReadLog, _id(job), offset, follow).result()
            if piece.offset > offset:
                yield f"[{piece.offset - offset:,} bytes were dropped]\n".encode()
            if not piece.data:
                return
            yield piece.data
            offset = piece.offset + len(piece.data)

    def _list(self, name: str | None) -> builtins.list[Job]:
        return builtins.list(self._session.ask(builtins.list[Job], m.ListJobs, name).result())


def _id(job: Job | str) -> str:
    if not isinstance(job, Job | str):
        raise TypeError(f"expected a job or its id, not {job!r}")
    return checked_text(job) if isinstance(job, str) else job.id
