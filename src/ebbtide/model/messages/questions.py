"""What a client asks the head about the cluster, its tokens and uploads."""

from typing import Any

from ebbtide.model.credentials import Role
from ebbtide.model.messages.base import Message

MAX_UPLOAD_BYTES = 256 * 1024**2


class Question(Message):
    id: int


class GetStatus(Question):
    pass


class GetOverview(Question):
    rows: int = 50  # Of each list.
    history: bool = False
    match: str = ""  # Only nodes with this in their id, state, virtual cluster or version,
    skip: int = 0  # after this many of them.


class GetNodes(Question):
    pass


class WhyShape(Question):
    shape_id: int


class WhyNode(Question):
    node: str


class DrainNode(Question):
    node: str
    deadline_s: float | None
    again: bool = False  # It is asked anew after a reconnection, so the node may have left.


class SetLimits(Question):
    type: str
    minimum: int
    maximum: int


class AwaitMinimum(Question):
    """Answered once every node type has its minimum, or a launch has failed."""


class CreateToken(Question):
    """Only the hash of the new token's secret leaves the process that made it."""

    token: str
    role: Role
    verifier: bytes
    cluster: str = ""
    weight: float = 1.0


class ListTokens(Question):
    pass


class RevokeToken(Question):
    name: str


class HasUpload(Question):
    digest: str


class AddUpload(Question):
    digest: str
    archive: bytes


class Answer(Message):
    id: int
    value: Any = None
    error: str | None = None
    error_type: str = "Refused"
