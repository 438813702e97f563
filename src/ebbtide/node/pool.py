"""Workers are forked on demand, reused for the same client and thread count, and reaped."""

import itertools

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command, Send
from ebbtide.node.records import Fork, Kill, Owner, Worker

# Long enough that imports are not paid for again after an ordinary pause.
WORKER_IDLE_S = 60.0


class Pool:
    def __init__(self, commands: list[Command], max_idle: int) -> None:
        self.node = ""
        self.workers: dict[str, Worker] = {}
        self.idle: dict[Worker, float] = {}  # Longest idle first, with when to reap it.
        self._commands = commands
        self._max_idle = max_idle
        self._numbers = itertools.count(1)

    def take(self, owner: Owner, threads: int) -> Worker:
        for worker in reversed(self.idle):
            if worker.owner is owner and worker.threads == threads:
                del self.idle[worker]
                return worker
        worker = Worker(f"worker-{next(self._numbers)}", owner, threads)
        self.workers[worker.id] = owner.workers[worker.id] = worker
        self._commands.append(Fork(worker.id))
        self.set_up(worker)
        return worker

    def set_up(self, worker: Worker) -> None:
        assert worker.owner.attach is not None
        setup = m.Setup(self.node, worker.owner.attach.environment, worker.threads)
        self._commands.append(Send(worker.id, setup))

    def give_back(self, worker: Worker, now: float) -> None:
        worker.lane = None
        if not worker.killed:
            self.idle[worker] = now + WORKER_IDLE_S
            if len(self.idle) > self._max_idle:
                self.kill(next(iter(self.idle)))

    def kill(self, worker: Worker) -> None:
        self.idle.pop(worker, None)
        if not worker.killed:
            worker.killed = True
            self._commands.append(Kill(worker.id))

    def remove(self, worker_id: str) -> Worker:
        worker = self.workers.pop(worker_id)
        del worker.owner.workers[worker_id]
        self.idle.pop(worker, None)
        return worker

    def reap(self, now: float) -> float:
        """Kill workers that have been idle for too long, and say when the next one is due."""
        for worker, due in list(self.idle.items()):
            if due > now:
                return due
            self.kill(worker)
        return NEVER
