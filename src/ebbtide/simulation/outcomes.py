"""Whether each call ended as it should have, given what the storm did."""

from ebbtide.model.errors import ActorLost, AuthError, TaskTimeout, Unschedulable
from ebbtide.simulation.client import SimClient
from ebbtide.simulation.work import Item
from ebbtide.simulation.world import World


def check(world: World, gentle: bool) -> None:
    for client in world.clients:
        for item in client.items if client.alive else ():
            _judge(item, world, gentle)
        _check_restarts_were_seen(client)


def _check_restarts_were_seen(client: SimClient) -> None:
    lives: dict[object, int] = {}
    for item in client.items:
        if item.actor and item.outcome == "done":
            assert lives.setdefault(item.actor, item.life) == item.life, "a silent reset"
        elif item.actor and isinstance(item.outcome, ActorLost):
            lives.pop(item.actor, None)


def _judge(item: Item, world: World, gentle: bool) -> None:
    outcome, terms = item.outcome, item.terms
    too_large = "64 CPU" in str(terms.shape)
    no_group = terms.shape.group and isinstance(outcome, Unschedulable | AuthError)
    if outcome == "cancelled" or no_group or item.cluster in world.removed:
        return
    if item.actor is not None:
        spared = gentle and not item.actor.killed and not item.actor.grouped
        assert outcome == "done" or not spared, f"an actor was lost with no fault: {outcome!r}"
        return
    assert isinstance(outcome, Unschedulable) == too_large, f"{terms.shape} ended {outcome!r}"
    if isinstance(outcome, TaskTimeout):
        slow = terms.timeout is not None and item.seconds >= terms.timeout
        assert slow or item.runs[-1].excused, "a quick call timed out"
    elif outcome == "done":
        assert not item.poison
    elif not too_large:
        assert not gentle, f"a call failed though nothing went wrong: {outcome!r}"
