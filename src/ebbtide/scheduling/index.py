"""Finding the few nodes that are worth a look, among thousands.

A set of nodes is an integer with a bit for each, so that filtering them all is a few ANDs. The
index only ever narrows the search: `placement.refusal` still decides whether a node fits.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ebbtide.model.machine import NEVER
from ebbtide.model.resources import CPU, GPU, PROCESSES, UNIT
from ebbtide.model.shape import Shape, label_values
from ebbtide.scheduling.account import Account, Build

MAX_RUNGS = 128  # An amount past this many shares the rung below it.


def _largest(account: Account, resource: str) -> int:
    """The most that one lease could take."""
    if resource != GPU:
        return account.free.get(resource, 0)
    cards = [account.free[card] for card in account.build.cards]
    return cards.count(UNIT) * UNIT or max(cards, default=0)


class _Ladder:
    """For one resource and each amount that has been asked for: the nodes with that much free."""

    def __init__(self, resource: str) -> None:
        self.resource = resource
        self.amounts: list[int] = []
        self.sets: list[int] = []
        self.free: dict[Account, int] = {}

    def rung(self, amount: int, bits: dict[Account, int]) -> int:
        at = bisect_left(self.amounts, amount)
        if at < len(self.amounts) and self.amounts[at] == amount:
            return at
        if len(self.amounts) >= MAX_RUNGS:
            return at - 1
        if not self.amounts:
            self.free = {account: _largest(account, self.resource) for account in bits}
        self.amounts.insert(at, amount)
        self.sets.insert(at, sum(bits[a] for a, free in self.free.items() if free >= amount))
        return at

    def update(self, account: Account, bit: int, free: int) -> None:
        old, self.free[account], sets = self.free.get(account, 0), free, self.sets
        if old != free:
            low, high = (old, free) if old < free else (free, old)
            for at in range(bisect_right(self.amounts, low), bisect_right(self.amounts, high)):
                sets[at] ^= bit

    def tightest(self, nodes: int) -> int:
        """Those of them that are on the lowest rung."""
        low, high, sets = 0, len(self.sets), self.sets
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if nodes & sets[middle] == nodes else (low, middle)
        return nodes if low == len(sets) else nodes ^ (nodes & sets[low])


class Index:
    """Over the nodes of one virtual cluster. It is brought up to date when it is asked."""

    def __init__(self) -> None:
        self.accounts: dict[Account, int] = {}  # Each with its bit.
        self.stale: dict[Account, None] = {}
        self._slots: list[Account] = []
        self._vacant: list[int] = []
        self._usable = 0
        self._ladders: dict[str, _Ladder] = {}
        self._labels: dict[tuple[str, str], int] = {}
        self._tiers: dict[tuple[bool, frozenset[str], tuple[float, ...]], int] = {}
        self._unclassed: dict[Account, None] = {}
        self._class_of: dict[Account, object] = {}
        self._classes: dict[object, int] = {}  # Nodes with the same free state score alike.
        self._builds: dict[Build, int] = {}
        self._cursors: dict[str, int] = {}

    def __iter__(self) -> Iterator[Account]:
        return iter(self.accounts)

    def __len__(self) -> int:
        return len(self.accounts)

    def __contains__(self, account: object) -> bool:
        return account in self.accounts

    def add(self, account: Account) -> None:
        slot = self._vacant.pop() if self._vacant else len(self._slots)
        self._slots[slot : slot + 1] = [account]
        self.accounts[account], self.stale[account] = 1 << slot, None
        self._flip_fixed(account)

    def remove(self, account: Account) -> None:
        self._flip_fixed(account)
        bit = self.accounts.pop(account)
        self._usable &= ~bit
        for ladder in self._ladders.values():
            ladder.update(account, bit, 0)
            del ladder.free[account]
        if account in self._class_of:
            _flip(self._classes, self._class_of.pop(account), bit)
        self.stale.pop(account, None)
        self._unclassed.pop(account, None)
        self._vacant.append(bit.bit_length() - 1)

    def _flip_fixed(self, account: Account) -> None:
        bit = self.accounts[account]
        _flip(self._tiers, (account.on_loan, account.build.specials, account.rank), bit)
        _flip(self._builds, account.build, bit)
        for label in account.labels.items():
            _flip(self._labels, label, bit)

    def _refresh(self) -> None:
        for account in self.stale:
            bit = self.accounts[account]
            if (account.open and account.reachable) != bool(self._usable & bit):
                self._usable ^= bit
            for resource, ladder in self._ladders.items():
                ladder.update(account, bit, _largest(account, resource))
        self._unclassed |= self.stale
        self.stale.clear()

    def _reclass(self) -> None:
        for account in self._unclassed:
            bit, state = self.accounts[account], account.state
            if account in self._class_of:
                _flip(self._classes, self._class_of[account], bit)
            self._class_of[account] = state
            _flip(self._classes, state, bit)
        self._unclassed.clear()

    def _ladder(self, resource: str, amount: int) -> tuple[_Ladder, int]:
        if (ladder := self._ladders.get(resource)) is None:
            ladder = self._ladders[resource] = _Ladder(resource)
            ladder.rung(1, self.accounts)  # So that every amount has a rung below it.
            for step in range(10) if resource in (CPU, GPU) else ():  # To tell the tightest.
                ladder.rung(UNIT << step, self.accounts)
        return ladder, ladder.rung(amount, self.accounts)

    def _fitting(self, shape: Shape) -> tuple[int, _Ladder | None]:
        if self.stale:
            self._refresh()
        nodes, main = self._usable, None
        for key, value in shape.labels:
            nodes &= sum(self._labels.get((key, one), 0) for one in label_values(value))
        for resource, amount in shape.needs:
            ladder, rung = self._ladder(resource, amount)
            nodes &= ladder.sets[rung]
            if resource == GPU or (main is None and resource != PROCESSES):
                main = ladder
        return nodes, main

    def tiers(self, shape: Shape, together: bool = False) -> Iterator[tuple[int, _Ladder | None]]:
        """The nodes that seem to have room, in sets, each wholly preferred to the next."""
        nodes, main = self._fitting(shape)
        if together or len(self._tiers) == 1:
            yield nodes, main
        elif nodes:
            asked = {name for name, _ in shape.needs}
            merged: dict[tuple[bool, int, tuple[float, ...]], int] = {}
            for (on_loan, specials, rank), members in self._tiers.items():
                if members := members & nodes:
                    key = on_loan, len(specials - asked), rank
                    merged[key] = merged.get(key, 0) | members
            yield from ((merged[key], main) for key in sorted(merged))

    def tightest_first(
        self, nodes: int, main: _Ladder | None, unlike: Collection[Account] | None
    ) -> Iterator[Account]:
        """With `unlike`, only one of each state, though any account in that stands for no other."""
        if unlike is not None and self._unclassed:
            self._reclass()
        while nodes:
            band = main.tightest(nodes) if main else nodes
            nodes ^= band
            while band:
                account = self._slots[(band ^ (band - 1)).bit_length() - 1]
                yield account
                alone = unlike is None or account in unlike or account.time_left_s < NEVER
                band ^= self.accounts[account] if alone else band & self._classes[account.state]

    def in_turn(self, nodes: int, cursor: str = "") -> Iterator[Account]:
        """Going round, from where the last search with this cursor stopped."""
        later = nodes >> (start := self._cursors.get(cursor, 0)) << start
        for part in (later, nodes ^ later):
            while part:
                self._cursors[cursor] = end = (part ^ (part - 1)).bit_length()
                part &= part - 1
                yield self._slots[end - 1]

    def where(self, suits: Callable[[Account], bool]) -> int:
        """For a test that depends only on what a node is built of."""
        return sum(n for n in self._builds.values() if suits(self._slots[n.bit_length() - 1]))

    def check(self) -> None:
        fresh = {
            account: bit for account, bit in self.accounts.items() if account not in self.stale
        }
        known = sum(fresh.values())
        for resource, ladder in self._ladders.items():
            free = {account: _largest(account, resource) for account in fresh}
            for amount, nodes in zip(ladder.amounts, ladder.sets, strict=True):
                assert nodes & known == sum(bit for a, bit in fresh.items() if free[a] >= amount)
        assert all(a.known_state in (None, a.state_with(a.free)) for a in self.accounts)


def _flip(sets: dict[Any, int], key: object, bit: int) -> None:
    if members := sets.get(key, 0) ^ bit:
        sets[key] = members
    else:
        del sets[key]
