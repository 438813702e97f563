"""The scheduler alone, on clusters large enough for the index to be used."""

import random

import pytest

from ebbtide.model.messages import Want
from ebbtide.model.options import bundles_of, terms_of
from ebbtide.model.resources import offer_of
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.gangs import Gang
from ebbtide.scheduling.scheduler import Scheduler


def shape(**options):
    return terms_of(options).shape


def add(scheduler, name, cpu, gpu=0, **labels):
    scheduler.add_node(Account.empty(name, offer_of(cpu, gpu, f"{4 * cpu}GiB", None), labels))


def ask(scheduler, owner, wanted, count=1):
    scheduler.set_demand(owner, [Want(1, wanted, count, 0.0, None)], 0.0)
    return [lease for _, leases in scheduler.place(0.0) for lease in leases]


@pytest.mark.parametrize("seed", range(10))
def test_the_index_finds_a_place_exactly_when_looking_at_every_node_would(seed):
    draw, scheduler = random.Random(seed), Scheduler()
    ledger, found = scheduler.ledger, set()
    for step in range(1200):
        if len(ledger.accounts) < 40:
            size = draw.choice([2, 8, 32]), draw.choice([0, 0, 2, 4])
            add(scheduler, str(step), *size, zone=draw.choice("abc"))
        node = draw.choice(list(ledger.accounts))
        if (chance := draw.random()) < 0.02:
            scheduler.remove_node(node, 0.0)
        elif chance < 0.1:
            scheduler.set_reachable(node, draw.random() < 0.8)
        elif chance < 0.3 and ledger.leases:
            scheduler.release(draw.choice(list(ledger.leases)), 0.0)
        wanted = shape(
            cpu=draw.choice([0.5, 1, 3, 7]),
            gpu=draw.choice([0, 0, 0.3, 0.6, 1, 2]),
            memory=draw.randrange(2**34),  # More amounts than the index keeps apart.
            labels=draw.choice([{}, {}, {"zone": "a"}, {"zone": ["b", "c"]}]),
            placement=draw.choice(["pack", "spread"]),
        )
        fits = any(placement.refusal(a, wanted) is None for a in ledger.accounts.values())
        assert len(ask(scheduler, "client", wanted)) == fits
        scheduler.set_demand("client", [], 0.0)
        for lease in [n for n in ledger.leases.values() if n.request == ("client", 1)]:
            scheduler.release(lease.id, 0.0)
            ask(scheduler, f"holder/{step}", lease.shape)
            scheduler.set_demand(f"holder/{step}", [], 0.0)
        found.add(fits)
    scheduler.check()
    assert found == {True, False}


def test_a_label_may_have_any_of_several_values():
    scheduler = Scheduler()
    for zone in "abcdef":
        add(scheduler, zone, 1, zone=zone)
    leases = ask(scheduler, "client", shape(labels={"zone": ["b", "e", "z"]}), count=6)
    assert sorted(lease.node for lease in leases) == ["b", "e"]


def test_a_fraction_leaves_room_for_the_sizes_that_have_been_arriving():
    scheduler = Scheduler()
    for name in "ab":
        add(scheduler, name, 8, gpu=1)
    for lease in ask(scheduler, "earlier", shape(gpu=0.5), count=4):
        scheduler.set_demand("earlier", [], 0.0)
        scheduler.release(lease.id, 0.0)
    ask(scheduler, "one", shape(gpu=0.5, node="a"))
    ask(scheduler, "two", shape(gpu=0.3, node="b"))
    # The tightest fit is a, where it would spoil a half.
    assert [lease.node for lease in ask(scheduler, "small", shape(gpu=0.2))] == ["b"]


def test_what_nothing_can_fit_need_not_be_stated_again_and_runs_once_it_fits():
    scheduler = Scheduler()
    add(scheduler, "small", 1)
    assert not ask(scheduler, "client", shape(cpu=8))
    scheduler.set_demand("client", [], 0.0, keep_unfit=True)
    scheduler.check()
    add(scheduler, "large", 8)
    assert [lease.node for _, [lease] in scheduler.place(0.0)] == ["large"]


def test_a_group_finds_the_one_node_with_room_among_many_that_nearly_have_it():
    scheduler = Scheduler()
    for number in range(41):
        add(scheduler, str(number), 4)
    for number in range(130):  # More amounts than the index keeps apart.
        [lease] = ask(scheduler, "earlier", shape(memory=number + 1))
        scheduler.set_demand("earlier", [], 0.0)
        scheduler.release(lease.id, 0.0)
    for number in range(40):
        scheduler.ask_once(
            f"client/{number}", terms_of({"cpu": 1, "memory": "12GiB"}, "actor").shape, 0.0
        )
    assert len(scheduler.place(0.0)) == 40
    bundles = tuple(bundles_of([{"cpu": 1, "memory": "8GiB"}], {}))
    request = scheduler.ask_once("client/group", bundles[0], 0.0)
    request.gang = request.whole = Gang(bundles, "pack")
    assert len(scheduler.place(0.0)) == 1
