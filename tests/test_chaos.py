"""A short chaos run, and proof that its checks can fail."""

import os
import sys

import pytest
from chaos import checks, enclosure


@pytest.mark.timeout(400)  # Longer than the run's own patience, which says what was stuck.
def test_a_short_run_breaks_no_promise(tmp_path):
    if reason := enclosure.obstacle():
        if "CI" in os.environ and sys.platform == "linux" and os.geteuid() == 0:
            pytest.fail(f"CI must do the chaos run, but {reason}")
        pytest.skip(f"no chaos run: {reason}")
    seed, faults = 1, 50
    assert enclosure.run("chaos.run", tmp_path, seed, faults) == 0


def born(copy):
    return {"event": "born", "actor": "a", "copy": copy}


def began(turn, copy="old", count=None):
    details = {"caller": "c", "turn": turn, "life": "first", "count": count or turn}
    return {"event": "began", "call": f"c/{turn}", "actor": "a", "copy": copy, **details}


def served(turn, copy="old"):
    return {"event": "served", "call": f"c/{turn}", "actor": "a", "copy": copy}


def settled(turn, outcome="right"):
    return {"event": "settled", "call": f"c/{turn}", "outcome": outcome, "text": "KeyError()"}


def ran(once):
    return {"event": "ran", "call": "c/1", "once": once}


def exited(killed):
    return {"event": "exited", "name": "c", "killed": killed}


ASKED = {"event": "asked", "call": "c/1", "client": "c", "kind": "task"}
OVERLAP = [began(1), born("new"), began(2, "new"), served(1)]
BAD = {
    "after copy new had begun serving": [*OVERLAP, settled(1)],
    "ran 2 times": [ran(once=True), ran(once=True)],
    "c/1 ran 2 times": [began(1), born("new"), began(1, "new")],
    "ran after a later call": [began(2), began(1)],
    "after a later call of its caller": [
        *(began(2, count=1), settled(2)),
        *(born("new"), began(1, "new", count=2), settled(1)),
    ],
    "forgotten": [began(1), settled(1), born("new"), began(2, "new", count=1), settled(2)],
    "never settled": [ASKED, exited(killed=False)],
    "settled 2 times": [ASKED, settled(1), settled(1)],
    "neither its value nor a named error": [ASKED, settled(1, "wrong")],
    "not ebbtide's": [{"event": "crashed", "client": "c", "text": "KeyError()"}],
}
GOOD = {
    "an old copy's reply is withheld": [*OVERLAP, settled(1, "ActorLost")],
    "a move is called off": [born("new"), began(1), served(1), settled(1)],
    "a task with retries runs again": [ASKED, ran(once=False), ran(once=False), settled(1)],
    "a killed client leaves a future": [ASKED, exited(killed=True)],
}


@pytest.mark.parametrize("words", BAD)
def test_the_checks_find_a_breach(words):
    [breach] = checks.breaches([born("old"), *BAD[words]])
    assert words in breach


@pytest.mark.parametrize("case", GOOD)
def test_the_checks_allow_what_faults_may_cause(case):
    assert checks.breaches([born("old"), *GOOD[case]]) == []
