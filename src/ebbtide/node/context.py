"""What a running task can learn about where it runs."""

from ebbtide.model.errors import EbbtideError
from ebbtide.model.resources import to_public
from ebbtide.model.shape import Shape
from ebbtide.node.board import Board


class Context:
    """A live view: each attribute is about the call that is running when it is read."""

    def __init__(self, board: Board) -> None:
        self.node_id = ""
        self.attempt = 1
        self.shape = Shape(())
        self._board = board

    @property
    def resources(self) -> dict[str, float]:
        return to_public(dict(self.shape.needs))

    @property
    def draining(self) -> bool:
        return self._board.draining

    def __repr__(self) -> str:
        return f"<Context node_id={self.node_id!r} attempt={self.attempt} {self.resources}>"


current: Context | None = None


def context() -> Context:
    """Inside a task: its node's id, its attempt (from 1), its resources, and any drain."""
    if current is None:
        raise EbbtideError("ebbtide.context() only works inside a task")
    return current
