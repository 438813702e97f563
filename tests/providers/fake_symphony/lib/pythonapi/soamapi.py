"""The calls of `soamapi` that public code shows, and no others, served by the fake grid.

The exception is `on_service_interrupt`, whose Python name is a guess.
"""

import atexit
import os
import queue
import threading
from multiprocessing.connection import Client

print("soamapi chatters on its standard output", flush=True)
atexit.register(os.abort)
_initialized = False


def initialize():
    global _initialized
    _initialized = True


class SoamException(Exception):
    def __init__(self, text, embedded=None):
        super().__init__(text)
        self._embedded = embedded

    def get_embedded_exception(self):
        return self._embedded


class SessionFlags:
    PARTIAL_ASYNC = "partial async"


class SessionCloseFlags:
    DESTROY_ON_CLOSE = "destroy"


class SessionCallback:
    pass


class DefaultSecurityCallback:
    def __init__(self, user, password):
        self._login = user, password


class DefaultTextMessage:
    def set_text(self, text):
        self._text = text.encode("ascii").decode()

    def get_text(self):
        return self._text


class SessionCreationAttributes:
    def set_session_name(self, name):
        self._name = name

    def set_session_type(self, name):
        self._type = name

    def set_session_flags(self, flags):
        self._flags = flags

    def set_session_callback(self, callback):
        self._callback = callback


class TaskSubmissionAttributes:
    def set_task_input(self, message):
        self._input = message.get_text()


def connect(application, security):
    assert _initialized
    return _Connection(application, *security._login)


class _Connection:
    def __init__(self, *login):
        self._link = Client(os.environ["FAKE_SYMPHONY"])
        self._answers, self._callbacks = queue.Queue(), {}
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._call("connect", *login)
        except SoamException:
            self.close()
            raise

    def create_session(self, attributes):
        assert attributes._flags == SessionFlags.PARTIAL_ASYNC
        number = self._call("create", attributes._name, attributes._type)
        self._callbacks[number] = attributes._callback
        return _Session(self, number)

    def close(self):
        self._call("disconnect")

    def _call(self, *request):
        self._link.send(request)
        error, result = self._answers.get()
        if error:
            raise SoamException(error)
        return result

    def _listen(self):
        while True:
            try:
                kind, *message = self._link.recv()
            except (EOFError, OSError):
                self._link.close()
                self._answers.put(("Symphony is no longer available", None))
                return
            if kind == "answer":
                self._answers.put(message)
            elif kind == "response":
                self._callbacks[message[0]].on_response(_Output(*message[1:]))
            else:
                self._callbacks[message[0]].on_exception(SoamException(message[1]))


class _Session:
    def __init__(self, connection, number):
        self._connection, self._number = connection, number

    def get_id(self):
        return self._number

    def send_task_input(self, attributes):
        self._connection._call("send", self._number, attributes._input)

    def close(self, flags):
        assert flags == SessionCloseFlags.DESTROY_ON_CLOSE
        self._connection._call("destroy", self._number)


class _Output:
    def __init__(self, text, error, embedded):
        self._text, self._error = text, error and SoamException(error, embedded)

    def is_successful(self):
        return self._error is None

    def populate_task_output(self, message):
        message.set_text(self._text)

    def get_exception(self):
        return self._error


class _TaskContext:
    def __init__(self, text):
        self._input, self._output = text, None

    def populate_task_input(self, message):
        message.set_text(self._input)

    def set_task_output(self, message):
        self._output = message.get_text()


class ServiceContainer:
    def run(self):
        """One task, from a socket on standard input. What follows it there is an interrupt."""
        from multiprocessing.connection import Connection

        link = Connection(0)
        task = _TaskContext(link.recv())
        self.on_create_service(None)
        self.on_session_enter(None)
        threading.Thread(target=self._await_interrupts, args=(link,), daemon=True).start()
        try:
            self.on_invoke(task)
            link.send((task._output, None))
        except Exception as error:
            link.send((None, repr(error)))
        self.on_session_leave()
        self.on_destroy_service()
        os._exit(0)

    def _await_interrupts(self, link):
        try:
            while link.recv():
                self.on_service_interrupt(None)
        except (EOFError, OSError):
            os._exit(1)
