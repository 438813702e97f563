"""The faults: which comes when, and how each is made and healed."""

import contextlib
import heapq
import itertools
import random
import signal
import threading
import time
from collections import Counter
from functools import partial

import psutil

import ebbtide
from chaos.cluster import CLIENTS, HEAD, HOSTS, NODES, Stuck

MEAN_GAP_S = 0.27
MAX_MISSES = 200  # Faults in a row that find nothing to hit.
# Faults that cost a process's start-up are rare enough for work to go on between them.
WEIGHTS = {
    "kill worker": 26,
    "kill node": 3,
    "kill client": 2,
    "kill head": 3,
    "stop worker": 18,
    "stop node": 4,
    "stop node and workers": 4,
    "stop client": 7,
    "stop head": 4,
    "drain by signal": 1.5,
    "drain by head": 2,
    "partition one way": 12,
    "partition both ways": 11,
    "isolate host": 3,
}
# Under every timeout; around those for silence; and around the one for orphans.
DURATIONS_S = {(0.05, 0.9): 75, (0.9, 4): 20, (7, 12): 5}


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


class Faults:
    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.counts = Counter()
        self._rng = random.Random(seed)
        self._cures = []
        self._order = itertools.count()
        self._stops = Counter()  # Stops overlap, and a process resumes with the last of them.
        self._drains = []

    def inflict_until(self, total):
        misses = 0
        while self.counts.total() < total:
            # Each fault has a generator of its own, so what it finds does not shift later ones.
            rng = random.Random(self._rng.getrandbits(64))
            self._pass(rng.expovariate(1 / MEAN_GAP_S))
            kind, seconds = _weighted(rng, WEIGHTS), rng.uniform(*_weighted(rng, DURATIONS_S))
            misses = 0 if self._inflict(kind, seconds, rng) else misses + 1
            if misses > MAX_MISSES:
                raise Stuck("there is nothing left to inflict a fault on")

    def heal(self):
        while self._cures:
            heapq.heappop(self._cures)[-1]()
        self.cluster.wait_for(
            lambda: not any(thread.is_alive() for thread in self._drains), "drains to be answered"
        )

    def _pass(self, seconds):
        until = time.monotonic() + seconds
        while True:
            while self._cures and self._cures[0][0] <= time.monotonic():
                heapq.heappop(self._cures)[-1]()
            self.cluster.tend()
            if (left := until - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.02))

    def _cure_after(self, seconds, cure):
        heapq.heappush(self._cures, (time.monotonic() + seconds, next(self._order), cure))

    def _count(self, kind, target, **details):
        self.counts[kind] += 1
        self.cluster.journal.note("fault", kind=kind, target=target, **details)

    def _inflict(self, kind, seconds, rng):
        """False if it found nothing to hit, and so does not count."""
        verb, noun = kind.split()[:2]
        if verb in ("partition", "isolate"):
            return self._partition(kind, seconds, rng)
        if noun == "worker":
            workers = self.cluster.workers()
            host, processes = None, workers and [rng.choice(workers)]
        else:
            # The first client is never killed, so that a future that hangs stays in sight.
            clients = CLIENTS[1:] if verb == "kill" else CLIENTS
            host = rng.choice({"head": [HEAD], "client": clients}.get(noun, NODES))
            processes = self.cluster.family(host)[: None if kind.endswith("workers") else 1]
        if kind == "drain by head":
            deadline = rng.choice([None, 0, 0.5, 3])
            self._drains.append(threading.Thread(target=self._drain, args=[host, deadline]))
            self._drains[-1].start()
            return True
        number = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "drain": signal.SIGTERM}[verb]
        if not (hit := [process for process in processes if _signal(process, number)]):
            return False
        if verb == "stop":
            self._stops.update(hit)
            self._cure_after(seconds, partial(self._resume, hit))
        elif verb == "kill" and host:
            self.cluster.members[host].killed = True
        self._count(kind, host, pids=[process.pid for process in hit], seconds=round(seconds, 2))
        return True

    def _resume(self, processes):
        self._stops -= Counter(processes)
        for process in processes:
            if process not in self._stops:
                _signal(process, signal.SIGCONT)

    def _partition(self, kind, seconds, rng):
        one, other = rng.sample(HOSTS, 2)
        while one in CLIENTS and other in CLIENTS:  # They send each other nothing.
            one, other = rng.sample(HOSTS, 2)
        others = [host for host in HOSTS if host != one] if kind == "isolate host" else [other]
        links = [(one, host) for host in others]
        if kind != "partition one way":
            links += [(host, one) for host in others]
        self.cluster.network.cut(links)
        self._cure_after(seconds, partial(self.cluster.network.heal, links))
        self._count(kind, one, others=others, seconds=round(seconds, 2))
        return True

    def _drain(self, host, deadline):
        """In a thread, as the head may be away and the node may take its time to leave."""
        with contextlib.suppress(ebbtide.EbbtideError), self.cluster.connect() as client:
            for node in [node for node in client.nodes() if node.labels["host"] == host][-1:]:
                report = client.drain(node, deadline)
                self._count("drain by head", host, node=node.id, deadline=deadline)
                report.result()


def _signal(process, number):
    try:
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        process.send_signal(number)  # It checks that the id has not been reused.
    except psutil.NoSuchProcess:
        return False
    return True
