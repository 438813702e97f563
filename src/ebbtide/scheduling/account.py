"""Leases, and the pages of the ledger that they are charged to."""

import functools
from collections import Counter
from typing import NamedTuple

from msgspec import Struct, field

from ebbtide.model.machine import NEVER
from ebbtide.model.messages import Loan, Proposal
from ebbtide.model.nodes import NodeType
from ebbtide.model.resources import CARD, CPU, GPU, MEMORY, PROCESSES, Amounts, Needs
from ebbtide.model.shape import Shape, root_of

# An owner, and that owner's number for a shape.
RequestKey = tuple[str, int]
# A root client and a shape: the leases that "spread" keeps apart.
Kin = tuple[str, Shape]


class Lease(Struct, frozen=True, gc=False):
    id: int
    node: str
    request: RequestKey
    shape: Shape
    cards: Needs = ()
    within: int | None = None  # The lease of the bundle that it is cut from.

    @classmethod
    def of(cls, proposal: Proposal, node: str) -> "Lease":
        request, shape = _shared((proposal.owner, proposal.shape_id), proposal.shape)
        return cls(proposal.lease, node, request, shape, proposal.cards, proposal.within)

    def as_proposal(self) -> Proposal:
        return Proposal(self.id, *self.request, self.shape, self.cards, self.within)

    @property
    def owner(self) -> str:
        return self.request[0]

    @property
    def needs(self) -> Needs:
        return self.shape.needs + self.cards

    @property
    def kin(self) -> Kin:
        return root_of(self.owner), self.shape


@functools.lru_cache(maxsize=4096)
def _shared(request: RequestKey, shape: Shape) -> tuple[RequestKey, Shape]:
    """One copy for all the leases that nodes report of a request."""
    return request, shape


class Build(Struct, frozen=True, cache_hash=True):
    """What a node or a bundle is made of."""

    total: Needs
    labels: tuple[tuple[str, str], ...]
    cards: tuple[str, ...]
    specials: frozenset[str]  # GPUs and custom resources.


@functools.lru_cache(maxsize=4096)
def _build(total: Needs, labels: tuple[tuple[str, str], ...]) -> Build:
    names = [name for name, _ in total if name not in (CPU, MEMORY, PROCESSES)]
    cards = tuple(name for name in names if name.startswith(CARD))
    return Build(total, labels, cards, frozenset(names).difference(cards))


class State(NamedTuple):
    """All that tells one node from another, for a choice between them."""

    build: Build
    cpu: int
    memory: int
    cards: tuple[int, ...]  # What is free on each that has any, in order.
    others: tuple[int, ...]


class Account(Struct, eq=False):
    """A page of the ledger, for a node or for a bundle."""

    node: str
    total: Amounts
    labels: dict[str, str]
    free: Amounts
    open: bool = True
    resumable: bool = False  # It is closed by a drain that can be called off.
    reachable: bool = True  # False while a node is out of touch but not yet given up.
    cluster: str = ""
    on_loan: bool = False  # So it takes only tasks that allow a retry.
    type: str = ""  # For a node: its type,
    pool: str | None = None  # the same if it has a manager,
    rank: tuple[float, ...] = ()  # the policy's liking for that type,
    time_left_s: float = NEVER  # and the longest call that it can still see through.
    host: "Account | None" = None  # For a bundle: its node's account,
    lease: int | None = None  # its own lease,
    bundle: int | None = None  # and its place in its group.
    leases: dict[int, Lease] = field(default_factory=dict)
    held: Counter[Kin] = field(default_factory=Counter)
    actors: int = 0
    loans: list[Loan] = field(default_factory=list)
    overdrafts: set[int] = field(default_factory=set)
    kind: object = None  # What the ledger has filed it under.
    known_build: Build | None = None
    known_state: State | None = None

    @classmethod
    def empty(cls, node: str, total: Amounts, labels: dict[str, str]) -> "Account":
        return cls(node, total, labels, dict(total))

    @classmethod
    def of_type(cls, kind: NodeType, node: str = "") -> "Account":
        account = cls.empty(node or f"type {kind.name}", kind.total, kind.labels)
        account.type, account.time_left_s = kind.name, kind.lifetime_s or NEVER
        return account

    @property
    def build(self) -> Build:
        if self.known_build is None:
            self.known_build = _build(tuple(self.total.items()), tuple(self.labels.items()))
        return self.known_build

    @property
    def state(self) -> State:
        if self.known_state is None:
            self.known_state = self.state_with(self.free)
        return self.known_state

    @property
    def fullness(self) -> float:
        return 1 - min(self.free[name] / total for name, total in self.build.total)

    def state_with(self, room: Amounts) -> State:
        build = self.build
        cards = tuple(sorted(filter(None, map(room.__getitem__, build.cards))))
        others = tuple(room[name] for name in build.specials if name != GPU)
        return State(build, room.get(CPU, 0), room.get(MEMORY, 0), cards, others)

    @property
    def name(self) -> str:
        return self.node if self.bundle is None else f"bundle {self.bundle}"

    @property
    def debt(self) -> int:
        """CPU in use beyond the total, and beyond what is lent."""
        return max(0, -self.free.get(CPU, 0) - sum(loan.cpu for loan in self.loans))

    def credit(self, shape: Shape) -> int:
        """Lent CPU that the shape may use. A task borrows only from shallower ones, so a CPU
        never has more processes waiting on it than the recursion is deep."""
        if not self.loans or shape.kind == "bundle":
            return 0
        return sum(n.cpu for n in self.loans if shape.kind == "actor" or n.depth < shape.depth)
