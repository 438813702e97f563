"""A client's queues: one for each shape of task, and one for each actor."""

from collections.abc import Container, Iterator

from ebbtide.client.tasks import Queue, Whereabouts
from ebbtide.model.options import Terms
from ebbtide.model.shape import Shape

_MAX_IDLE = 1024


class Queues(dict[int, Queue]):
    def __init__(self, ids: Iterator[int], wanted: Container[int]) -> None:
        self.by_target: dict[Shape | str, Queue] = {}
        self.stirred: dict[Queue, None] = {}  # Those that may have something to do.
        self._ids = ids
        self._wanted = wanted
        self._prune_above = _MAX_IDLE

    def of(self, terms: Terms) -> Queue:
        return self.by_target.get(terms.actor or terms.shape) or self._open(terms)

    def _open(self, terms: Terms) -> Queue:
        if len(self) > self._prune_above:
            for target, old in list(self.by_target.items()):
                remembers = old.actor is not None and old.actor.opened and not old.actor.ended
                if not (old.id in self._wanted or old.lanes or old.queued or remembers):
                    del self.by_target[target], self[old.id]
            self._prune_above = 2 * len(self) + _MAX_IDLE
        actor = Whereabouts(terms.actor) if terms.actor else None
        queue = Queue(next(self._ids), terms.shape, actor)
        self[queue.id] = self.by_target[terms.actor or terms.shape] = queue
        return queue
