"""A script that holds a manager's sessions. Its standard input is a socket to that manager.

It ends when that socket closes, and closes nothing as it goes: closing a session ends its node.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from typing import Any

CALL_LIMIT_S = 150  # A call that hangs would hold up all others, so it ends this process.
PARTING_S = 2  # For a launch that is under way when the manager dies.
MAX_REASON = 2000


class Refused(Exception):
    """Symphony holds no task for the node."""


class Manager:
    def __init__(self) -> None:
        self._socket = socket.socket(fileno=0)
        self._sending = threading.Lock()
        self.requests: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._socket.makefile("rb"):
                self.requests.put(line)
        self.requests.put(None)
        time.sleep(PARTING_S)
        os._exit(1)


class Sessions:
    """Each has its own connection, so none is left dead by an outage. They share one socket."""

    def __init__(self, soamapi: Any, manager: Manager) -> None:
        self._soamapi, self._manager = soamapi, manager
        self._open: dict[str, tuple[Any, Any, Any]] = {}

    def check(self, login: dict[str, str], name: str) -> None:
        self._create(login, name)
        self.close(name)

    def launch(self, login: dict[str, str], node: str, order: object, journal: str) -> None:
        if node in self._open:
            return
        session = self._create(login, node)
        record = os.path.join(journal, f"{node}.{session.get_id()}")
        try:
            _create_durably(record)
            message = self._soamapi.DefaultTextMessage()
            message.set_text(json.dumps(order))
            task = self._soamapi.TaskSubmissionAttributes()
            task.set_task_input(message)
            session.send_task_input(task)
        except Exception as error:
            self.close(node)  # The task may have arrived. Only this makes it a refusal.
            with contextlib.suppress(OSError):
                os.unlink(record)
            raise Refused(_describe(error)) from None

    def close(self, node: str) -> str | None:
        """The id of the session that was ended, if this process had one for the node."""
        if node not in self._open:
            return None
        connection, session, _ = self._open.pop(node)
        try:
            ended = str(session.get_id())
            session.close(self._soamapi.SessionCloseFlags.DESTROY_ON_CLOSE)
            return ended
        finally:
            with contextlib.suppress(Exception):
                connection.close()

    def _create(self, login: dict[str, str], node: str) -> Any:
        soamapi, connection = self._soamapi, None
        callback = _callback(soamapi, self._manager, node)
        try:
            security = soamapi.DefaultSecurityCallback(login["user"], login["password"])
            connection = soamapi.connect(login["application"], security)
            attributes = soamapi.SessionCreationAttributes()
            attributes.set_session_name(node)
            attributes.set_session_type(login["session_type"])
            attributes.set_session_flags(soamapi.SessionFlags.PARTIAL_ASYNC)
            attributes.set_session_callback(callback)
            session = connection.create_session(attributes)
        except Exception as error:
            if connection is not None:
                with contextlib.suppress(Exception):
                    connection.close()
            raise Refused(_describe(error)) from None
        callback.session = str(session.get_id())
        self._open[node] = connection, session, (callback, security)  # The library borrows these.
        return session


def _callback(soamapi: Any, manager: Manager, node: str) -> Any:
    """One for each session, so it knows its node before there is a task to hear of."""

    class Callback(soamapi.SessionCallback):  # type: ignore[misc]
        session = ""

        def on_response(self, handle: Any) -> None:
            if handle.is_successful():
                output = soamapi.DefaultTextMessage()
                handle.populate_task_output(output)
                self._report(True, output.get_text()[:MAX_REASON])
            else:
                self._report(True, _describe(handle.get_exception()))

        def on_exception(self, exception: Any) -> None:
            self._report(False, _describe(exception))

        def _report(self, ended: bool, reason: str) -> None:
            manager.tell({"node": node, "session": self.session, "ended": ended, "reason": reason})

    return Callback()


def _describe(error: Any) -> str:
    if error is None:
        return "Symphony gave no reason"
    text = str(error).strip() or type(error).__name__
    cause = error.get_embedded_exception() if hasattr(error, "get_embedded_exception") else None
    return (text if cause is None else f"{text}: {cause}")[:MAX_REASON]


def _create_durably(path: str) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _load() -> Any:
    with contextlib.suppress(ImportError):  # Not needed if PYTHONPATH names the right build.
        importlib.import_module("soamapiversion")
    soamapi = importlib.import_module("soamapi")
    soamapi.initialize()
    return soamapi


def serve(manager: Manager) -> None:
    try:
        sessions = Sessions(_load(), manager)
    except Exception as error:
        manager.tell(
            f"cannot load soamapi in {sys.executable}: {_describe(error)}. Source Symphony's "
            "profile, and set client_python to a version that Symphony has a build for"
        )
        return
    manager.tell(None)
    while (request := manager.requests.get()) is not None:
        number, verb, arguments = json.loads(request)
        signal.alarm(CALL_LIMIT_S)
        try:
            answer = {"result": getattr(sessions, verb)(**arguments)}
        except Exception as error:
            answer = {"refused" if isinstance(error, Refused) else "failed": _describe(error)}
        signal.alarm(0)
        manager.tell({"number": number, **answer})


if __name__ == "__main__":
    serve(Manager())
    os._exit(0)  # The library's own teardown can abort.
