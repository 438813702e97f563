"""Sharing a queue's calls among the nodes that have room for them."""

from collections.abc import Iterator

from ebbtide.client.tasks import Lane, Queue, Submit, Task, Transfer
from ebbtide.model.machine import NEVER, Command
from ebbtide.model.messages import MAX_CALLS_PER_MESSAGE

BRIEF_S = 0.0001
# A lane whose workers all have a call is sent no more than this at a time.
BATCH_BYTES = 1024 * 1024
# Pieces of one block of `map` in flight per slot, while the right size is still being learnt.
_PIECES_PER_SLOT = 3


class Dispatcher:
    def __init__(self, commands: list[Command], ids: Iterator[int]) -> None:
        self._commands = commands
        self._ids = ids

    def dispatch(self, queue: Queue, slots: int) -> None:
        level = -(-(queue.queued + queue.sent) // slots)  # Calls per slot, if shared out evenly.
        for name, lane in list(queue.lanes.items()):
            held = len(lane.sent)
            room = min(lane.window, level * lane.slots) - held
            # A busy lane is topped up in a few large batches rather than after every result.
            if room <= 0 or (room < min(queue.queued, lane.window // 3) and held >= lane.slots):
                continue
            while room > 0 and (batch := self._take(queue, lane, room, slots)):
                brief = queue.sent == 1 and (queue.duration_s or NEVER) < BRIEF_S
                self._commands.append(Submit(name, queue.id, batch, brief))
                room = room - len(batch) if len(batch) == MAX_CALLS_PER_MESSAGE else 0
                if queue.shape.placement == "spread":
                    queue.lanes[name] = queue.lanes.pop(name)  # The others go first next time.

    def _take(self, queue: Queue, lane: Lane, room: int, slots: int) -> list[Task]:
        tasks, sent, batch = queue.tasks, lane.sent, []
        room, weight, values = min(room, MAX_CALLS_PER_MESSAGE), 0, None
        while room and tasks and (weight < BATCH_BYTES or len(sent) < lane.slots):
            task = tasks.popleft()
            if task.dead:
                continue
            if task.job is None and not task.blocked:
                queue.queued -= 1
            elif (chunk := self._cut(queue, lane, task, slots)) is None:
                break
            else:
                task = chunk
            if task.values is not values:
                values = task.values
                weight += self._transfer(lane, task)
            weight += len(task.call.payload)
            task.lane = lane
            sent[task.call.id] = task
            batch.append(task)
            room -= 1
        queue.sent += len(batch)
        return batch

    def _cut(self, queue: Queue, lane: Lane, task: Task, slots: int) -> Task | None:
        """As much of the task as should go now. The rest returns to the front of the queue."""
        size = (
            1 if task.solo or not task.job else min(task.job.size, queue.queued // (2 * slots) + 1)
        )
        if task.blocked or (task.items > size and len(lane.sent) >= _PIECES_PER_SLOT * lane.slots):
            queue.tasks.appendleft(task)
            return None
        if task.items > size:
            queue.tasks.appendleft(task.part(task.call.id, size, task.items))
            task = task.part(next(self._ids), 0, size)
        queue.queued -= task.items
        return task

    def _transfer(self, lane: Lane, task: Task) -> int:
        route, weight = lane.node, 0
        for value in task.values:
            if value.key not in route.known:
                route.known.add(value.key)
                self._commands.append(Transfer(route.id, value))
                weight += value.size
        return weight
