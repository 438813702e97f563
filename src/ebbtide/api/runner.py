"""The actor that runs a job's command, and passes its output and its end on to the head."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from ebbtide.api import nested
from ebbtide.model import messages as m
from ebbtide.model.exits import describe_exit
from ebbtide.node import context
from ebbtide.wire import tokens

SEND_EVERY_S = 0.05
LAST_OUTPUT_S = 1.0  # A child that it left behind may hold the pipe open for ever.


class Runner:
    def __init__(self, job: str, command: list[str], top: str | None, env: dict[str, str]) -> None:
        habitat = context.habitat
        assert habitat is not None and habitat.upload is not None
        self._job, self._session = job, nested.session()
        self._unsent, self._offset, self._lock = bytearray(), 0, threading.Lock()
        upload = Path(habitat.uploads, habitat.upload)
        self._scratch = upload / f".{job}"  # It goes with the upload, if this process is killed.
        folder = self._scratch / (top or "job")
        folder.mkdir(parents=True)
        if top and (upload / top).is_dir():
            shutil.copytree(upload / top, folder, dirs_exist_ok=True)
        given = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
            "PWD": str(folder),
            "PYTHONUNBUFFERED": "1",
            tokens.ADDRESS_VARIABLE: habitat.head,
            tokens.TOKEN_VARIABLE: habitat.seat.token,
            tokens.UPLOAD_VARIABLE: habitat.upload,
            "EBBTIDE_JOB": job,
        }
        try:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | given | env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
            )
        except (OSError, ValueError) as error:
            self._end(127, f"it could not be started: {error}")
            return
        self._stopping = self._session.ask(None, m.AwaitJob, job, True)
        reader = threading.Thread(target=self._read, daemon=True)
        reader.start()
        threading.Thread(target=self._report, args=(reader,), daemon=True).start()
        # All that it has started is in this worker's process group, and a worker ignores this.
        self._stopping.add_done_callback(lambda _: os.killpg(0, signal.SIGTERM))

    def _read(self) -> None:
        assert self._process.stdout is not None
        while data := self._process.stdout.read(65536):
            with self._lock:
                self._unsent += data
                if (excess := len(self._unsent) - m.MAX_LOG_BYTES) > 0:
                    del self._unsent[:excess]
                    self._offset += excess

    def _send(self) -> None:
        with self._lock:
            offset, data = self._offset, bytes(self._unsent)
            self._offset += len(data)
            self._unsent.clear()
        if data:
            self._session.ask(None, m.JobOutput, self._job, offset, data).result()

    def _report(self, reader: threading.Thread) -> None:
        while self._process.poll() is None:
            self._send()
            time.sleep(SEND_EVERY_S)
        reader.join(m.STOP_GRACE_S - LAST_OUTPUT_S if self._stopping.done() else LAST_OUTPUT_S)
        self._send()
        code = self._process.returncode
        self._end(128 - code if code < 0 else code, f"it {describe_exit(code)}")

    def _end(self, code: int, reason: str) -> None:
        with contextlib.suppress(OSError):
            shutil.rmtree(self._scratch)
        self._session.tell(m.JobExited, self._job, code, reason)
