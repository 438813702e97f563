"""The tasks and the actor that run on nodes. Each leaves its trace in the journal."""

import os
import time

import ebbtide


def unique():
    return os.urandom(6).hex()


def answer(call):
    """Different for every call, so that a reply that goes to the wrong future shows."""
    return call[::-1]


def task(journal, call, seconds, once=False):
    journal.note("ran", call=call, once=once, node=ebbtide.context().node_id)
    time.sleep(seconds)
    return answer(call)


def parent(journal, call, seconds):
    # A parent may be retried, and its children are then new calls.
    names = [f"{call}/{unique()}" for _ in range(2)]
    client = ebbtide.Client().options(cpu=0.5, retries=0)
    children = [client.submit(task, journal, name, seconds, True) for name in names]
    right = [child.result() for child in children] == [answer(name) for name in names]
    return answer(call) if right else "a child's value was wrong"


def visitor(call, actor):
    caller = f"{call}/{unique()}"
    names = [f"{caller}/{turn}" for turn in range(3)]
    replies = [actor.serve(name, caller, turn, 0) for turn, name in enumerate(names)]
    right = [reply.result() for reply in replies] == [answer(name) for name in names]
    return answer(call) if right else "an actor's value was wrong"


class Witness:
    """A restart begins a new life. A restart or a move makes a new copy."""

    def __init__(self, journal, actor):
        self.journal, self.actor, self.life, self.count = journal, actor, unique(), 0
        self._born("constructor")

    def __setstate__(self, state):
        vars(self).update(state)
        self._born("move")

    def _born(self, by):
        self.copy, node = unique(), ebbtide.context().node_id
        self.journal.note("born", actor=self.actor, copy=self.copy, by=by, node=node)

    def serve(self, call, caller, turn, seconds):
        self.count += 1
        where = {"call": call, "actor": self.actor, "copy": self.copy}
        self.journal.note(
            "began", **where, caller=caller, turn=turn, life=self.life, count=self.count
        )
        time.sleep(seconds)
        self.journal.note("served", **where)
        return answer(call)
