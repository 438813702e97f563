"""What a client knows of a placement group: the head's latest word on it."""

from concurrent.futures._base import FINISHED

from ebbtide.client.future import Future, Source
from ebbtide.model import messages as m
from ebbtide.model.errors import EbbtideError, NotFound, Unschedulable


class GroupView:
    def __init__(self, source: Source, news: m.GroupAt) -> None:
        self.news = news
        self.refusal: str | None = None  # Of a resize, until `wait` has raised it.
        self.ending: EbbtideError | None = None
        self.changed: Future[None] = Future(source)  # Replaced at each change.

    def hear(self, news: m.GroupAt | m.Ended) -> None:
        if isinstance(news, m.Ended):
            self.end((Unschedulable if news.unschedulable else NotFound)(news.reason))
        else:
            self.news, self.refusal = news, news.refusal or self.refusal
            self._wake()

    def end(self, error: EbbtideError) -> None:
        self.ending = self.ending or error
        self._wake()

    def _wake(self) -> None:
        changed, self.changed = self.changed, Future(self.changed.source)
        changed.settle(FINISHED, None, None)
