"""A client's connections to nodes: dialling them, losing them, and the values that each holds."""

from ebbtide.client.queues import Queues
from ebbtide.client.replies import Replies
from ebbtide.client.tasks import Dial, Release, Route, Warn
from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Close, Command, Send

FIRST_REDIAL_S = 0.1
MAX_REDIAL_S = 5.0
WARN_AFTER_DIALS = 4
# How long to wait for the head to say why a node was lost, before failing calls without that.
POST_MORTEM_S = 1.0
_CLOSED = "its connection closed"


class Links:
    def __init__(
        self, commands: list[Command], routes: dict[str, Route], queues: Queues, replies: Replies
    ) -> None:
        self.wake_at = NEVER
        self._commands = commands
        self._routes = routes
        self._queues = queues
        self._replies = replies

    def pointed_to(self, news: m.Route) -> None:
        if (route := self._routes.get(news.node)) is None:
            self._routes[news.node] = Route(news.node, news.address, news.token, news.term)
            self._commands.append(Dial(news.node, news.address, news.token))
        elif news.term > route.term:
            route.term, route.leaving = news.term, False

    def dial_failed(self, node: str, error: str, now: float) -> None:
        if route := self._routes.get(node):
            route.error = error
            self._redial(route, now)
            if route.failures == WARN_AFTER_DIALS:
                self._commands.append(Warn(f"work is waiting for node {node}: {error}"))

    def _redial(self, route: Route, now: float) -> None:
        route.dial_at = now + min(MAX_REDIAL_S, FIRST_REDIAL_S * 2 ** min(route.failures, 16))
        route.failures += 1
        self.wake_at = now

    def disconnected(self, node: str, now: float) -> None:
        if route := self._routes.get(node):
            self._hang_up(route, started=True)
            route.doom_at = min(route.doom_at, now + POST_MORTEM_S)
            self._redial(route, now)

    def gone(self, node: str, reason: str) -> None:
        if route := self._routes.pop(node, None):
            self._hang_up(route, started=True)
            self._replies.fail_doomed(route, reason)

    def said_goodbye(self, node: str, term: int) -> None:
        self._hang_up(route := self._routes.pop(node), started=False)
        self._replies.fail_doomed(route, _CLOSED)
        if route.term > term:  # The node stays after all, and has a lease for us.
            self.pointed_to(m.Route(node, route.address, route.token, route.term))

    def _hang_up(self, route: Route, started: bool) -> None:
        route.connected = False
        route.known.clear()
        self._commands.append(Close(route.id))
        self._replies.take_back(route, started)

    def forget(self, keys: list[int]) -> None:
        """No call refers to these values any more."""
        for route in self._routes.values():
            if held := route.known.intersection(keys):
                route.known -= held
                self._commands.append(Release(route.id, sorted(held)))

    def shed(self, route: Route, keys: list[int]) -> None:
        spare = route.known.intersection(keys)
        for queue in self._queues.values():
            for task in queue.lanes[route.id].sent.values() if route.id in queue.lanes else ():
                spare.difference_update(value.key for value in task.values)
        route.known -= spare
        self._commands.append(Send(route.id, m.Forget(sorted(spare))))

    def run_timers(self, now: float) -> None:
        self.wake_at = NEVER
        for route in self._routes.values():
            if now >= route.doom_at:
                self._replies.fail_doomed(route, _CLOSED)
            if now >= route.dial_at:
                route.dial_at = NEVER
                self._commands.append(Dial(route.id, route.address, route.token))
            self.wake_at = min(self.wake_at, route.doom_at, route.dial_at)
