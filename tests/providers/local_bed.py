"""Processes of this machine. They start through a script that can be made to hang or to fail."""

import contextlib
import re
import signal
import sys

import psutil

from providers.bed import Bed


class LocalBed(Bed):
    provider = "local"
    refusal = "exited with code 7"

    def __init__(self, folder):
        super().__init__(folder)
        self.python = folder / "python"
        self.python.write_text(
            f'#!/bin/sh\n[ -e "{folder}/refuse" ] && exit 7\n'
            f'[ -e "{folder}/stall" ] && set -- -c "import time; time.sleep(600)" "$4"\n'
            f'export BED="{folder}"\nexec "{sys.executable}" "$@"\n'
        )
        self.python.chmod(0o755)

    def settings(self):
        return f'python = "{self.python}"\n'

    def _nodes(self):
        found = {}
        for process in psutil.process_iter(["cmdline"]):
            match = re.search('"id":"([^"]+)"', (process.info["cmdline"] or [""])[-1])
            with contextlib.suppress(psutil.Error):
                if match and process.environ().get("BED") == str(self.folder):
                    found[process] = match[1], process.ppid()
        pids = {process.pid for process in found}
        return [(node, p) for p, (node, parent) in found.items() if parent not in pids]

    def held(self):
        return [node for node, _ in self._nodes()]

    def _signal(self, number, node=None):
        for name, process in self._nodes():
            if node in (None, name):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def kill(self, node):
        self._signal(signal.SIGKILL, node)

    def evict(self, node):
        self._signal(signal.SIGTERM, node)

    def _flag(self, name, on):
        if on:
            (self.folder / name).touch()
        else:
            (self.folder / name).unlink(missing_ok=True)

    def stall(self, on):
        self._flag("stall", on)

    def refuse(self, on):
        self._flag("refuse", on)

    def close(self):
        self._signal(signal.SIGKILL)
