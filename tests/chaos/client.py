"""A client that keeps every kind of work going until its standard input closes."""

import concurrent.futures
import contextlib
import faulthandler
import functools
import itertools
import os
import random
import signal
import sys
import threading
import traceback

import ebbtide
from chaos import work
from chaos.journal import Journal

SHARED = "shared"
PAUSE_S = 0.1
OVERDUE_S = 20


class Workload:
    def __init__(self, client, journal, name):
        self.client, self.journal, self.name = client, journal, name
        self.light = client.options(cpu=0.5)
        self.finish = threading.Event()
        self._numbers = itertools.count()

    def ask(self, kind):
        call = f"{self.name}/{next(self._numbers)}"
        self.journal.note("asked", call=call, client=self.name, kind=kind)
        return call

    def settle(self, call, value):
        if isinstance(value, ebbtide.EbbtideError):
            self.journal.note("settled", call=call, outcome=type(value).__name__, text=str(value))
        elif value == work.answer(call):
            self.journal.note("settled", call=call, outcome="right")
        else:
            self.journal.note("settled", call=call, outcome="wrong", text=repr(value))

    def submit(self, kind, start):
        """Make a call by `start(call)`, and note how it ends as soon as it does."""
        call = self.ask(kind)
        try:
            future = start(call)
        except ebbtide.EbbtideError as error:
            self.settle(call, error)
            raise
        future.add_done_callback(lambda _: self.settle(call, _value_or_error(future)))
        return future

    def wait(self, futures):
        while late := concurrent.futures.wait(futures, OVERDUE_S).not_done:
            self.journal.note("overdue", client=self.name, why=self.client.why(late.pop()))

    def task(self, kind, view, rng, once=False):
        seconds = rng.choice([0, 0, 0.01, 0.05, 0.3])
        return self.submit(kind, lambda c: view.submit(work.task, self.journal, c, seconds, once))

    def tasks(self, rng):
        once = self.light.options(retries=0, placement=rng.choice(["pack", "spread"]))
        futures = [self.task("task", self.light, rng) for _ in range(3)]
        self.wait(futures + [self.task("retries=0", once, rng, True) for _ in range(4)])

    def maps(self, rng):
        once = rng.random() < 0.3
        view = self.light.options(retries=0) if once else self.light
        calls = [self.ask("map") for _ in range(20)]
        each = functools.partial(work.task, self.journal, seconds=0.002, once=once)
        try:
            for value in view.map(each, list(calls), return_exceptions=True):
                self.settle(calls.pop(0), value)
        except ebbtide.EbbtideError as error:
            for call in calls:
                self.settle(call, error)
        self.finish.wait(3 * PAUSE_S)

    def nested(self, rng):
        seconds = rng.choice([0, 0.1])
        start = functools.partial(self.light.submit, work.parent, self.journal, seconds=seconds)
        self.wait([self.submit("nested", start)])

    def converse(self, kind, actor, rng, bursts):
        caller, turns = work.unique(), itertools.count()

        def start(call):
            return actor.serve(call, caller, next(turns), rng.choice([0, 0, 0.01, 0.1]))

        # The next burst goes out while this one is in flight, to put their order at risk.
        earlier = []
        for _ in range(bursts):
            burst = [self.submit(kind, start) for _ in range(3)]
            self.wait(earlier)
            earlier = burst
            if self.finish.wait(PAUSE_S):
                break
        self.wait(earlier)

    def witness(self, **options):
        return self.client.options(**options).actor(work.Witness, self.journal, work.unique())

    def actors(self, rng):
        actor = self.witness(cpu=0.25, restarts=rng.choice([0, 2, 100]), movable=rng.random() < 0.5)
        try:
            self.converse("actor", actor, rng, rng.randrange(5, 40))
            self.wait([self.submit("nested", lambda c: self.light.submit(work.visitor, c, actor))])
        finally:
            self.client.kill(actor)

    def shared_actor(self, rng):
        """All clients call it, so one can reach a new copy while another still has the old."""
        try:
            actor = self.client.get_actor(SHARED)
        except ebbtide.NotFound:
            actor = self.witness(name=SHARED, detached=True, movable=True, restarts=10_000)
        self.converse("named actor", actor, rng, 200)

    def groups(self, rng):
        strategy = rng.choice(["pack", "strict_pack", "spread", "strict_spread"])
        with self.client.group([{"cpu": 0.75}] * 2, strategy) as group:
            group.wait()
            actor = self.witness(group=group, bundle=0, cpu=0.25, restarts=5, movable=True)
            inside = self.light.options(group=group, retries=0)
            futures = [self.task("group task", inside, rng, True) for _ in range(4)]
            if rng.random() < 0.5:
                group.resize([{"cpu": 0.75}] * rng.choice([1, 2]) + [{"cpu": 0.5}])
            self.converse("group actor", actor, rng, rng.randrange(2, 15))
            self.wait(futures)

    def repeat(self, activity):
        rng = random.Random(f"{self.name} {activity.__name__}")
        while not self.finish.wait(PAUSE_S):
            try:
                activity(rng)
            except ebbtide.EbbtideError as error:
                self.journal.note("raised", client=self.name, text=repr(error))
                if isinstance(error, ebbtide.ClusterUnavailable):
                    self.finish.set()  # It has given up on the head, so another takes its place.
            except Exception:
                self.journal.note("crashed", client=self.name, text=traceback.format_exc())
                self.finish.set()

    def run(self):
        activities = self.tasks, self.maps, self.nested, self.actors, self.shared_actor, self.groups
        threads = [threading.Thread(target=self.repeat, args=[each]) for each in activities]
        for thread in threads:
            thread.start()
        threading.Thread(target=lambda: (os.read(0, 1), self.finish.set()), daemon=True).start()
        for thread in threads:
            thread.join()


def _value_or_error(future):
    try:
        return future.result()
    except BaseException as error:
        return error


def main(folder, name):
    faulthandler.register(signal.SIGUSR1)  # For the harness to ask where a stuck client is.
    journal = Journal(folder)
    with contextlib.suppress(ebbtide.ClusterUnavailable), ebbtide.Client() as client:
        Workload(client, journal, name).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
