"""The seeded fault simulation, and proof that it finds bugs that are planted in the real code."""

import inspect
import os
import sys
import textwrap

import pytest
from msgspec import structs

from ebbtide.client import losses
from ebbtide.client.actor_calls import ActorCalls
from ebbtide.client.demand import Demand
from ebbtide.client.replies import Replies
from ebbtide.head.actors import Actors
from ebbtide.head.clients import Clients
from ebbtide.head.groups import Groups
from ebbtide.head.machine import HeadMachine
from ebbtide.head.membership import Membership
from ebbtide.head.owners import Owners
from ebbtide.head.recovery import Recovery
from ebbtide.managers.machine import ManagerMachine
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, Close
from ebbtide.model.provision import Cadence
from ebbtide.model.tether import Tether
from ebbtide.node.drain import Drain
from ebbtide.node.host import Host
from ebbtide.node.lane import Lane
from ebbtide.node.leases import Leases
from ebbtide.node.loans import Loans
from ebbtide.node.machine import NodeMachine
from ebbtide.node.port import Port
from ebbtide.scheduling import placement
from ebbtide.simulation import faults
from ebbtide.simulation.world import node_type

SEEDS = int(os.environ.get("EBBTIDE_SEEDS", 120))
RARE_SEEDS = (5165, 6358, 6428)  # Each has a case that about one seed in a thousand reaches.

# The owner of a function, its name, and a piece of its source with what to put there instead.
BUGS = {
    "placement ignores what is in use": (
        placement,
        "refusal",
        "room = account.free",
        "room = account.total",
    ),
    "a drain kills running calls": (
        Drain,
        "begin",
        "if deadline_s is not None",
        "deadline_s = 0\n    if True",
    ),
    "a node says that it is empty too soon": (
        NodeMachine,
        "_report_drain",
        "self._beat(empty",
        "self._beat(True",
    ),
    "a heartbeat frees leases that are on their way": (
        Membership,
        "heartbeat",
        "lease <= beat.seen and ",
        "",
    ),
    "the end of a lease is never reported": (Leases, "_free", "self.changed = True", "pass"),
    "a dead client's demand stays": (
        Clients,
        "left",
        "self._set_demand(owner.id, [], now)",
        "pass",
    ),
    "a running call is taken back": (
        Lane,
        "revoked",
        "(worker, unstarted)",
        "(worker, len(worker.sent))",
    ),
    "retries=0 is retried": (losses, "charge", "task.losses < retries", "task.losses <= retries"),
    "a cancelled call is settled": (Replies, "_results", "if task.dead:", "if False:"),
    "a call that comes back is in no demand": (Demand, "_set_aside", " + queue.sent", ""),
    "a lagging listing means gone": (
        ManagerMachine,
        "listed",
        " and instance.visible_at <= asked_at",
        "",
    ),
    "a provider's word outranks a node's own": (
        Membership,
        "vanished",
        "session.peer is not None",
        "False",
    ),
    "an orphan is left running": (ManagerMachine, "_stop_orphans", "since <= clock", "False"),
    "a loan takes any task": (placement, "refusal", "shape.once or ", ""),
    "a node changes hands with its old workers": (
        Drain,
        "serve_again",
        "if self._pool.workers:",
        "if False:",
    ),
    "a lost order is not repeated": (
        Membership,
        "heartbeat",
        "not current or not beat.drain",
        "False",
    ),
    "a node that stays is not pointed to again": (
        Owners,
        "route",
        "owner.routes.get(node) != member.term",
        "node not in owner.routes",
    ),
    "an actor restarts while its old copy may live": (
        Actors,
        "decide",
        "a.fence not in self.membership.unfenced",
        "True",
    ),
    "a paused actor goes on serving": (Host, "flow", "self.phase is Phase.SERVING and", ""),
    "a restart is silent": (ActorCalls, "_mourn", "if news:", "if False:"),
    "a call overtakes one with a large value": (
        Port,
        "accept",
        "not (parked and self.ordered)",
        "True",
    ),
    "a removed group keeps its bundles": (
        Groups,
        "dismantle",
        "self.release(lease, reason)",
        "pass",
    ),
    "lent CPU is also passed up": (
        Loans,
        "decide",
        " and not local and not scheduler.ledger.leases",
        "",
    ),
    "the head sends before it commits": (
        HeadMachine,
        "decide",
        "self.commands.insert(0, ",
        "self.commands.append(",
    ),
    "a node's leases are not adopted": (
        Recovery,
        "adopt_reported",
        "self._scheduler.adopt(lease)",
        "pass",
    ),
    "lost orders to end are not repeated": (
        Recovery,
        "adopt_reported",
        "and not wanted",
        "and False",
    ),
}


@pytest.mark.parametrize("seed", [*range(SEEDS), *RARE_SEEDS])
def test_invariants_hold_under_faults(seed):
    world = faults.run(seed)
    assert not world.leftovers()


def test_a_seed_replays_exactly():
    first, second = (faults.run(7) for _ in range(2))
    assert [event[:2] for event in first.network.history] == [e[:2] for e in second.network.history]


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, monkeypatch):
    owner, name, right, wrong = BUGS[bug]
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source
    scope = {}
    exec(source.replace(right, wrong), vars(sys.modules[function.__module__]), scope)
    monkeypatch.setattr(owner, name, scope[name])
    with pytest.raises(faults.SimulationFailure, match=r"seed \d+ failed"):
        for seed in range(300):
            faults.run(seed)
    monkeypatch.undo()
    faults.run(seed)  # So it was the bug that failed it.


def test_an_older_head_is_refused():
    terms = m.Welcome("x", "cluster", 5, True, 1, 8, 0, 100)
    tether = Tether(commands := [])
    assert tether.welcomed(terms, 0)
    assert not tether.welcomed(structs.replace(terms, epoch=4), 1) and commands == [Close(HEAD)]
    manager = ManagerMachine("x", node_type(), Cadence(), embedded=False)
    for epoch, node in ((5, "new"), (4, "old")):
        manager.receive(
            HEAD, [structs.replace(terms, epoch=epoch), m.Orders({node: ""}, [], [])], 0
        )
    assert list(manager.instances) == ["new"]
