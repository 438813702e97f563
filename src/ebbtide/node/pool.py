"""Workers are forked on demand, reused for the same root client and settings, and reaped."""

import itertools

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command, Send
from ebbtide.model.resources import CARD
from ebbtide.model.shape import root_of
from ebbtide.node.records import Dispatch, Fork, Kill, Outfit, Owner, Revoke, Share, Worker
from ebbtide.scheduling.account import Lease

# Long enough that imports are not paid for again after an ordinary pause.
WORKER_IDLE_S = 60.0


class Pool:
    def __init__(self, commands: list[Command], max_idle: int, gpu_ids: list[str]) -> None:
        self.node = ""
        self.terms: m.Welcome | None = None
        self.commands = commands
        self.workers: dict[str, Worker] = {}
        self.idle: dict[Worker, float] = {}  # Longest idle first, with when to reap it.
        self._max_idle = max_idle
        self._gpu_ids = gpu_ids
        self._numbers = itertools.count(1)

    def take(self, lease: Lease) -> Worker:
        cards = tuple(sorted(name for name, _ in lease.cards))
        outfit = Outfit(root_of(lease.owner), lease.shape.threads, cards)
        for worker in reversed(self.idle) if lease.shape.kind == "task" else ():
            if worker.outfit == outfit:
                del self.idle[worker]
                return worker
        worker = Worker(f"worker-{next(self._numbers)}", outfit)
        self.workers[worker.id] = worker
        self.commands.append(Fork(worker.id))
        return worker

    def set_up(self, worker: Worker, environment: m.Environment) -> None:
        if worker.environment != environment:
            assert self.terms is not None
            root, threads, cards = worker.outfit
            gpus = [self._gpu_ids[n] for n in sorted(int(card[len(CARD) :]) for card in cards)]
            setup = m.Setup(
                self.node,
                environment,
                threads,
                worker.id,
                root,
                gpus if self._gpu_ids else None,
                self.terms,
            )
            self.commands.append(Send(worker.id, setup))
        worker.environment = environment

    def dispatch(self, worker: Worker, owner: Owner, seat: m.Seat, calls: list[m.Call]) -> None:
        """Send calls, after any of their values that the worker lacks."""
        loaded = owner.loaded.get(worker)
        if loaded is None:
            loaded = owner.loaded[worker] = set()
            worker.callers[owner] = None
        for call in calls:
            if call.function not in loaded or call.needs:
                for key in (call.function, *call.needs):
                    if key not in loaded:
                        loaded.add(key)
                        self.commands.append(Share(worker.id, owner.id, key, owner.values[key]))
        worker.batches += 1
        work = m.Work(worker.batches, owner.id, None if worker.seat is seat else seat, calls)
        worker.seat, worker.ticketed = seat, True
        self.commands.append(Dispatch(worker.id, work))

    def unload(self, owner: Owner, keys: list[int] | None) -> None:
        """Have workers drop these values of a client, or all that they know of it."""
        for worker, loaded in owner.loaded.items():
            if keys is None:
                del worker.callers[owner]
                self.commands.append(Send(worker.id, m.Unload(owner.id, None)))
            elif known := [key for key in keys if key in loaded]:
                loaded.difference_update(known)
                self.commands.append(Send(worker.id, m.Unload(owner.id, known)))
        if keys is None:
            owner.loaded.clear()

    def revoke(self, worker: Worker) -> None:
        if not worker.revoking:
            worker.revoking, worker.ticketed = True, False
            self.commands.append(Revoke(worker.id))

    def give_back(self, worker: Worker, now: float) -> None:
        worker.holder = None
        if not worker.killed:
            self.idle[worker] = now + WORKER_IDLE_S
            if len(self.idle) > self._max_idle:
                self.kill(next(iter(self.idle)))

    def kill(self, worker: Worker) -> None:
        self.idle.pop(worker, None)
        if not worker.killed:
            worker.killed = True
            self.commands.append(Kill(worker.id))

    def remove(self, worker_id: str) -> Worker:
        worker = self.workers.pop(worker_id)
        for owner in worker.callers:
            del owner.loaded[worker]
        self.idle.pop(worker, None)
        return worker

    def reap(self, now: float) -> float:
        """Kill workers that have been idle for too long, and say when the next one is due."""
        for worker, due in list(self.idle.items()):
            if due > now:
                return due
            self.kill(worker)
        return NEVER
