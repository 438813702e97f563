"""Symphony's side, in the test's process, so that it outlives managers.

It runs the real service for each task, by the application profile in the docs.
"""

import contextlib
import itertools
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, Listener, Pipe
from pathlib import Path
from xml.etree import ElementTree

from ebbtide.providers import symphony

HERE = Path(__file__).parent
SERVICE = Path(symphony.__file__).with_name("service.py")
USER, PASSWORD = "tide", "s3cret pässword"


class Rejected(Exception):
    pass


@dataclass
class Session:
    id: str
    name: str
    client: Connection | None
    open: bool = True
    task: str | None = None  # Its input, while it is pending or running.
    instance: subprocess.Popen | None = None
    link: Connection | None = None
    starts: int = 0
    failures: int = 0
    suspended: bool = False
    killed: bool = False


class Grid:
    def __init__(self, folder):
        page = (HERE.parents[2] / "docs/symphony.md").read_text()
        profile = ElementTree.fromstring(re.search("```xml\n(.*?)```", page, re.S)[1])
        self.application = profile.find("{*}Consumer").get("applicationName")
        self.type = dict(profile.find("{*}SessionTypes/{*}Type").attrib)
        self.grace_s = 30
        self.stalled, self.logged_on = False, True
        self.rejections = {}  # By request: the reason to give instead of serving it.
        self.after_send = lambda session: None  # Runs before the client is answered.
        self.sessions = []
        self._folder, self._numbers = folder, itertools.count(101)
        self._lock = threading.RLock()
        self._threads, self._clients, self._closed = [], set(), False
        self._listener = Listener(backlog=64)
        command = folder / "symphony-bin/soamcontrol"
        command.parent.mkdir()
        script = shlex.join([sys.executable, str(HERE / "bin/soamcontrol.py")])
        command.write_text(f'#!/bin/sh\nexec {script} "$@"\n')
        command.chmod(0o755)
        self.env = {
            "FAKE_SYMPHONY": self._listener.address,
            "PYTHONPATH": _prepend(HERE / "lib", "PYTHONPATH"),
            "PATH": _prepend(command.parent, "PATH"),
        }
        self._spawn(self._accept)

    # What an administrator sees and does

    def busy(self):
        return [session.name for session in self.sessions if session.task is not None]

    def open(self):
        return [session.name for session in self.sessions if session.open]

    def session(self, name):
        return [session for session in self.sessions if session.name == name][-1]

    def start(self, session):
        with self._lock:
            if session.task is None or session.instance is not None or self._closed:
                return
            session.link, theirs = Pipe()
            with theirs, (self._folder / "symphony-service.log").open("a") as log:
                session.instance = subprocess.Popen(
                    [sys.executable, SERVICE],
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=log,
                    cwd=self._folder,
                    env=os.environ | self.env,
                )
            session.starts += 1
            session.link.send(session.task)
            self._spawn(self._supervise, session, session.instance, session.link)

    def kill_task(self, session):
        with self._lock:
            session.killed = True
            if session.instance is not None:
                session.instance.kill()
            elif session.task is not None:
                self._finish(session, None, "The task was killed")

    def suspend(self, session):
        """A task that outlasts the grace period is pending again, until `start`."""
        with self._lock:
            session.suspended = True
            self._interrupt(session)

    def abort(self, session, reason):
        with self._lock:
            self.complain(session, reason)
            self._end(session)

    def complain(self, session, reason):
        self._tell(session.client, "exception", session.id, reason)

    def close(self):
        with self._lock:
            self._closed = True
            for session in self.sessions:
                self.kill_task(session)
            for client in self._clients:
                with socket.socket(fileno=os.dup(client.fileno())) as sock:
                    sock.shutdown(socket.SHUT_RDWR)
        Client(self._listener.address).close()  # Wakes the thread that accepts.
        for thread in self._threads:
            thread.join()
        self._listener.close()

    # Requests

    def _on_connect(self, client, application, user, password):
        if (user, password) != (USER, PASSWORD):
            raise Rejected("Security error: Authentication failed")
        if application != self.application:
            raise Rejected(f"Application {application} is not registered")

    def _on_create(self, client, name, session_type):
        if session_type != self.type["name"]:
            raise Rejected(f"Session type {session_type} is not defined")
        self.sessions.append(Session(str(next(self._numbers)), name, client))
        return self.sessions[-1].id

    def _on_send(self, client, number, text):
        session = self._find(number)
        session.task = text
        if not self.stalled:
            self.start(session)
        return session

    def _on_destroy(self, client, number):
        session = self._find(number)
        assert session.client is client
        self._end(session)

    def _on_disconnect(self, client):
        for session in self.sessions:
            if session.client is client:
                self._end(session)

    def _on_soamcontrol(self, client, application, number):
        if not self.logged_on:
            raise Rejected("Not logged on")
        assert application == self.application
        self.abort(self._find(number), "The session was killed")

    def _find(self, number):
        for session in self.sessions:
            if session.id == number and session.open:
                return session
        raise Rejected(f"Session {number} is not open")

    # Machinery

    def _spawn(self, target, *args):
        thread = threading.Thread(target=target, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        while True:
            client = self._listener.accept()
            with self._lock:
                if self._closed:
                    return client.close()
                self._clients.add(client)
                self._spawn(self._serve, client)

    def _serve(self, client):
        verb = None
        with contextlib.suppress(EOFError, OSError):
            while verb != "disconnect":
                verb, *arguments = client.recv()
                self._tell(client, "answer", *self._answer(client, verb, arguments))
        with self._lock:
            self._clients.remove(client)
            client.close()
            for session in self.sessions:
                if session.client is client:
                    session.client = None
                    if self.type.get("abortSessionIfClientDisconnect") != "false":
                        self._end(session)

    def _answer(self, client, verb, arguments):
        try:
            if verb in self.rejections:
                raise Rejected(self.rejections[verb])
            with self._lock:
                result = getattr(self, f"_on_{verb}")(client, *arguments)
            if verb == "send":
                self.after_send(result)
                result = None
        except Rejected as error:
            return str(error), None
        return None, result

    def _tell(self, link, *message):
        with self._lock, contextlib.suppress(OSError):
            if link is not None:
                link.send(message)

    def _end(self, session):
        session.open = False
        if session.instance is None:
            session.task = None
        self._interrupt(session)

    def _interrupt(self, session):
        if session.instance is not None:
            self._tell(session.link, "interrupt")
            self._spawn(_kill_after, session.instance, self.grace_s)

    def _supervise(self, session, instance, link):
        try:
            output, error = link.recv()
        except (EOFError, OSError):
            output, error = None, "the service instance exited"
        instance.wait()
        with self._lock:
            link.close()
            session.instance = session.link = None
            if not session.open:
                session.task = None
            elif session.killed:
                self._finish(session, None, "The task was killed")
            elif error is None:
                self._finish(session, output, None)
            elif not session.suspended:
                session.failures += 1
                if session.failures > int(self.type["taskRetryLimit"]):
                    self._finish(session, None, "The task failed", error)
                else:
                    self.start(session)

    def _finish(self, session, output, error, embedded=None):
        session.task = None
        self._tell(session.client, "response", session.id, output, error, embedded)


def _kill_after(process, seconds):
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()


def _prepend(path, variable):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))
