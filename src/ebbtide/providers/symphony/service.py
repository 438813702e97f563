"""The service to deploy to Symphony, as this one file. Each task runs one node until it exits."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import os
import signal
import subprocess
import threading
from typing import IO, Any

with contextlib.suppress(ImportError):  # Not needed if PYTHONPATH names the right build.
    import soamapiversion  # noqa: F401
import soamapi

PR_SET_PDEATHSIG = 1
LAST_WORDS_S = 1.0  # Something that the node started may hold its stderr open for ever.
LAST_WORDS_BYTES = 1000


class NodeService(soamapi.ServiceContainer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._node: subprocess.Popen[bytes] | None = None
        self._interrupted = False

    def on_invoke(self, task_context: Any) -> None:
        """The task succeeds however the node ends. A failed one would be run again, in vain."""
        self._interrupted = False
        message = soamapi.DefaultTextMessage()
        task_context.populate_task_input(message)
        order = json.loads(message.get_text())
        output = soamapi.DefaultTextMessage()
        output.set_text(self._run(order["command"], order["secrets"]))
        task_context.set_task_output(output)

    def on_service_interrupt(self, *_: Any) -> None:
        """IBM documents `onServiceInterrupt`. This spelling follows that of the other hooks."""
        self._interrupted = True
        if (node := self._node) is not None:
            node.terminate()

    def on_create_service(self, service_context: Any) -> None:
        pass

    def on_session_enter(self, session_context: Any) -> None:
        pass

    def on_session_leave(self) -> None:
        pass

    def on_destroy_service(self) -> None:
        pass

    def _run(self, command: list[str], secrets: dict[str, str]) -> str:
        """How the node ended, in ASCII, since the encoding of a text message is not known."""
        try:
            node = self._node = _start(command, secrets)
        except (OSError, ValueError) as error:
            return _ascii(f"it could not be started on {os.uname().nodename}: {error}")
        if self._interrupted:
            node.terminate()
        tail = bytearray()
        relay = threading.Thread(target=_relay, args=(node.stderr, tail), daemon=True)
        relay.start()
        code = node.wait()
        relay.join(LAST_WORDS_S)
        ending = f"it exited with code {code}" if code >= 0 else f"it was killed by signal {-code}"
        ending += f" on {os.uname().nodename}"
        if self._interrupted:
            ending += ", after Symphony interrupted it"
        last_line = tail.strip().rpartition(b"\n")[2].strip()
        if code > 0 and last_line:
            ending += f": {last_line.decode(errors='replace')}"
        return _ascii(ending)


def _start(command: list[str], secrets: dict[str, str]) -> subprocess.Popen[bytes]:
    prctl, service = ctypes.CDLL(None).prctl, os.getpid()

    def end_with_service() -> None:
        """Symphony takes a slot back by killing the service. The node must not keep using it."""
        prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != service:
            os._exit(1)

    environment = {**os.environ, **secrets}
    # On a single host, Symphony may have been started from the manager's shell.
    environment.pop("EBBTIDE_SYMPHONY_PASSWORD", None)
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=end_with_service,
    )


def _relay(stream: IO[bytes], tail: bytearray) -> None:
    """Not by lines, since a progress bar's has no end."""
    with stream:
        while chunk := os.read(stream.fileno(), io.DEFAULT_BUFFER_SIZE):
            tail[:] = (tail + chunk)[-LAST_WORDS_BYTES:]
            with contextlib.suppress(OSError):
                os.write(2, chunk)


def _ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


if __name__ == "__main__":
    NodeService().run()
