"""Serves /metrics, /healthz and /readyz.

It runs on threads, so that it answers while a standby blocks on the store's lock, and while the
head's loop is stuck. Those threads never read the head's state: they ask its loop to.
"""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Iterable
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Metric, MetricsHandler, ProcessCollector
from prometheus_client.registry import Collector

from ebbtide.api import metrics
from ebbtide.head.shell import HeadShell
from ebbtide.wire import addresses

log = logging.getLogger(__name__)
T = TypeVar("T")

STUCK_S = 2.0  # Four times the longest pause that a head of 10,000 nodes has been seen to make.
# Each has a thread. Past this the oldest makes way, so that idle ones cannot shut a probe out.
MAX_CONNECTIONS = 32
SILENCE_S = 10.0  # A connection that says nothing for this long is closed.


class Monitor(Collector):
    def __init__(self, listen: str) -> None:
        self._head: HeadShell | None = None
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._server = _Server(addresses.listen(listen), self)
        self.url = f"http://{addresses.of(self._server.socket)}/metrics"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def watch(self, head: HeadShell | None) -> None:
        """The head while it serves, and None once it has stopped."""
        self._head = head

    def serving(self) -> bool:
        """Raises `TimeoutError` if the head's loop is stuck, as does `collect`."""
        return bool(self._ask(lambda head: not head.exited.done()))

    def collect(self) -> Iterable[Metric]:
        found = self._ask(lambda head: metrics.read(head.machine, head.now()))
        return [metrics.leading(found is not None), *(found or ())]

    def _ask(self, question: Callable[[HeadShell], T]) -> T | None:
        if (head := self._head) is None:
            return None

        async def answer() -> T:
            return question(head)

        future = asyncio.run_coroutine_threadsafe(answer(), head.loop)
        try:
            return future.result(STUCK_S)
        finally:
            future.cancel()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, monitor: Monitor) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.monitor = listener, monitor
        self._connections: list[socket.socket] = []

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections = [*(sock for sock in self._connections if sock.fileno() >= 0), request]
        if len(self._connections) > MAX_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("could not answer a request for metrics")


class _Handler(MetricsHandler):
    server: _Server
    timeout = SILENCE_S

    def handle(self) -> None:
        self.registry = self.server.monitor.registry
        with contextlib.suppress(OSError):  # The caller has hung up.
            super().handle()

    def do_GET(self) -> None:
        monitor, path = self.server.monitor, self.path.partition("?")[0]
        try:
            if path == "/metrics":
                super().do_GET()
            elif path not in ("/healthz", "/readyz"):
                self._say(HTTPStatus.NOT_FOUND, "there are /metrics, /healthz and /readyz")
            elif monitor.serving():
                self._say(HTTPStatus.OK, "leading")
            else:
                status = HTTPStatus.OK if path == "/healthz" else HTTPStatus.SERVICE_UNAVAILABLE
                self._say(status, "not leading: it is starting, standing by or stopping")
        except TimeoutError:
            self._say(HTTPStatus.SERVICE_UNAVAILABLE, f"stuck: no answer within {STUCK_S:g} s")

    def _say(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
