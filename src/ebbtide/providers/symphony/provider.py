"""Launches, lists and stops, from the journal and from what the client script hears."""

import asyncio
import contextlib
import logging
import shlex
import subprocess
from collections.abc import Callable
from typing import Any

from ebbtide.model.exits import describe_exit
from ebbtide.model.provision import Cadence, Sighting, Stage
from ebbtide.providers.base import Launch, Provider, Site
from ebbtide.providers.symphony.bridge import Bridge
from ebbtide.providers.symphony.journal import Entry, Journal
from ebbtide.providers.symphony.settings import (
    SymphonySettings,
    read_password,
    take_password_from_environment,
)

log = logging.getLogger(__name__)

SOAMCONTROL_LIMIT_S = 30
# Symphony tells a client when a task ends, but not when it starts.
NO_NEWS = Sighting(Stage.RUNNING)


class SymphonyProvider(Provider):
    Settings = SymphonySettings
    # A listing reads only the journal. The client script takes one call at a time.
    cadence = Cadence(list_every_s=5.0, list_gap_s=0.1, parallel_calls=4)

    def __init__(self, settings: SymphonySettings, site: Site) -> None:
        super().__init__(settings, site)
        take_password_from_environment()
        self._settings = settings
        self._journal = Journal(settings.journal, settings.application, site)
        self._bridge = Bridge(settings.client_python, self._hear)
        self._news: dict[Entry, Sighting] = {}
        self._changed: Callable[[], None] = lambda: None

    async def check(self) -> None:
        await asyncio.to_thread(self._journal.prepare)
        await self._bridge.call("check", login=await self._login(), name=self.site.owner)

    async def watch(self, changed: Callable[[], None]) -> None:
        self._changed = changed

    async def launch(self, launch: Launch) -> None:
        await asyncio.to_thread(self._journal.prepare)
        if await asyncio.to_thread(self._journal.of, launch.node):
            return
        await self._bridge.call(
            "launch",
            login=await self._login(),
            node=launch.node,
            order={"command": launch.command, "secrets": launch.secrets},
            journal=str(self._journal.folder),
        )

    async def list(self) -> dict[str, Sighting]:
        heard_of = set(self._news)
        entries = await asyncio.to_thread(self._journal.entries)
        for stopped in heard_of.difference(entries):
            self._news.pop(stopped, None)
        found: dict[str, Sighting] = {}
        for entry in entries:
            # Of two sessions for one node, the one that ended may be the refused duplicate.
            if entry.node not in found or found[entry.node].stage is Stage.ENDED:
                found[entry.node] = self._news.get(entry, NO_NEWS)
        return found

    async def stop(self, node: str) -> None:
        closed = None
        if self._bridge.running:
            with contextlib.suppress(ConnectionError):  # It is killed below instead.
                closed = await self._bridge.call("close", node=node)
        for entry in await asyncio.to_thread(self._journal.of, node):
            if entry.session != closed:
                await asyncio.to_thread(self._kill, entry)
            await asyncio.to_thread(self._journal.remove, entry)

    async def close(self) -> None:
        await self._bridge.close()

    async def _login(self) -> dict[str, str]:
        settings = self._settings
        return {
            "application": settings.application,
            "session_type": settings.session_type,
            "user": settings.user,
            "password": await asyncio.to_thread(read_password, settings.password_file),
        }

    def _hear(self, news: dict[str, Any]) -> None:
        entry = Entry(news["node"], news["session"])
        if news["ended"]:
            self._news[entry] = Sighting(Stage.ENDED, news["reason"])
        else:
            # The session was aborted, or only our connection broke. A drain is right for both.
            self._news.setdefault(entry, Sighting(Stage.LEAVING, news["reason"]))
        self._changed()

    def _kill(self, entry: Entry) -> None:
        """End a session that the client script does not hold.

        A failure is final, since it cannot be told from that of a session that has already ended.
        No slot stays taken: the head has dismissed the node, or will refuse it.
        """
        # It runs on the account's own logon, since any user can read a password in its arguments.
        target = f"{self._settings.application}:{entry.session}"
        command = ["soamcontrol", "session", "kill", target]
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=SOAMCONTROL_LIMIT_S,
                start_new_session=True,  # So that it cannot prompt at the terminal.
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        else:
            if done.returncode == 0:
                return
            said = done.stdout.decode(errors="replace").strip()
            problem = f"it {describe_exit(done.returncode)}: {said}"
        log.warning(
            "the session of %s may still be open; run `%s` (%s)",
            entry.node,
            shlex.join(command),
            problem,
        )
