"""A provider that another package might add: any built-in one, with faults on top."""

import json
import os
import signal
import time
from pathlib import Path

from msgspec import structs

from ebbtide.providers import Provider, Throttled
from ebbtide.providers.registry import provider_named

FOLDER = Path(os.environ["UNRELIABLE_FOLDER"])
_Real = provider_named(os.environ["UNRELIABLE_PROVIDER"])


class Unreliable(Provider):
    """It logs each call that gets through. Files in the folder turn its faults on."""

    Settings = _Real.Settings
    default_python = _Real.default_python

    def __init__(self, settings, site):
        super().__init__(settings, site)
        self._real = _Real(settings, site)
        self._calls = 0
        self._first_seen = {}
        self._lag_s = 2.0 * (FOLDER / "lag").exists()
        lag_s = min(3.0, self._real.cadence.listing_lag_s) + 2 * self._lag_s
        self.cadence = structs.replace(
            self._real.cadence, list_every_s=1.0, list_gap_s=0.2, listing_lag_s=lag_s
        )

    def _admit(self, *call):
        self._calls += 1
        if (FOLDER / "throttle").exists() and self._calls % 3 == 0:
            call = ("throttled", *call)
        with (FOLDER / "calls").open("a") as log:
            print(json.dumps(call), file=log)
        if call[0] == "throttled":
            raise Throttled("every third call")

    async def watch(self, changed):
        if not (FOLDER / "deaf").exists():
            await self._real.watch(changed)

    async def launch(self, launch):
        self._admit("launch", launch.node)
        await self._real.launch(launch)
        if (FOLDER / "die").exists():
            (FOLDER / "die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    async def list(self):
        self._admit("list")
        found, now = await self._real.list(), time.monotonic()
        return {
            node: seen
            for node, seen in found.items()
            if self._first_seen.setdefault(node, now) + self._lag_s <= now
        }

    async def stop(self, node):
        self._admit("stop", node)
        await self._real.stop(node)

    async def close(self):
        await self._real.close()
