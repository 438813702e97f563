"""What messages are made of, and those that any peer of the head may get."""

from msgspec import Struct

# Raise this with any change to a message or to the meaning of one.
PROTOCOL = 3


class Message(Struct, array_like=True, tag=True, tag_field="_", omit_defaults=True, gc=False):
    pass


class Part(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Welcome(Message):
    id: str
    cluster: str
    epoch: int
    durable: bool  # Whether the head can come back, so that it is worth waiting for.
    heartbeat_s: float
    silence_s: float
    fit_timeout_s: float
    orphan_timeout_s: float
    token: str | None = None  # A node's own, to come back with,
    key: str = ""  # and the key that passes to it are derived from.


class Heard(Message):
    """The `clock` of a heartbeat that arrived. A node that stops hearing this stops serving.

    A client or a manager sends one, and gets it back, to learn that the head is still there.
    """

    clock: float


class Dismiss(Message):
    reason: str
    planned: bool = False
    denied: bool = False


def all_messages(base: type[Message] = Message) -> list[type[Message]]:
    return [kind for child in base.__subclasses__() for kind in (child, *all_messages(child))]
