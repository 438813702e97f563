"""Actors and groups, between a client and the head."""

from ebbtide.model.messages.base import Message, Part
from ebbtide.model.messages.calls import Environment
from ebbtide.model.messages.questions import Question
from ebbtide.model.options import Traits
from ebbtide.model.resources import Needs
from ebbtide.model.shape import Shape, Strategy

# An actor's class and arguments, or its state when it moves, pass through the head in one message.
MAX_ACTOR_BYTES = 512 * 1024**2


class Recipe(Part):
    """How to make an actor: a call of its class, with every value that the call refers to."""

    creator: str
    environment: Environment
    function: int
    payload: bytes
    values: dict[int, bytes]
    asynchronous: bool = False  # For one that has moved: it is unpickled on an event loop.


class ActorInfo(Part):
    id: str
    title: str
    methods: list[str]


class CreateActor(Question):
    actor: ActorInfo
    shape: Shape
    traits: Traits
    fit_timeout_s: float | None
    lineage: tuple[int, ...]
    recipe: Recipe


class FindActor(Question):
    name: str


class KillActor(Question):
    actor: str


class WhyResident(Question):
    resident: str  # An actor or a group.


class Watch(Message):
    """Keep the client told where this actor or group is."""

    resident: str


class ActorAt(Message):
    """`lease` is None while it is nowhere. `cause` says what ended the last incarnation."""

    resident: str
    incarnation: int
    node: str | None
    lease: int | None
    cause: str | None


class Ended(Message):
    """An actor or a group is no more."""

    resident: str
    reason: str
    unschedulable: bool = False


class CreateGroup(Question):
    group: str
    bundles: list[Shape]
    strategy: Strategy
    detached: bool
    fit_timeout_s: float | None
    lineage: tuple[int, ...] = ()


class ResizeGroup(Question):
    group: str
    bundles: list[Shape]


class ClearGroup(Question):
    group: str
    keep: list[str]


class RemoveGroup(Question):
    group: str


class GroupAt(Message):
    resident: str
    bundles: list[Needs]  # As it will be once any resize is done.
    nodes: list[str | None]
    ready: bool
    refusal: str | None = None  # Why a resize was given up.
