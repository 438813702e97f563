"""What a running task or actor can learn about where it runs."""

from ebbtide.model.errors import EbbtideError
from ebbtide.model.habitat import Habitat
from ebbtide.model.resources import to_public
from ebbtide.node.board import NOTICE, Board


class Context:
    """A live view: each attribute is about the call that is running when it is read."""

    def __init__(self, habitat: Habitat, board: Board, cell: int) -> None:
        self.attempt = 1
        self.gpu_ids: list[int | str] = []
        self._habitat = habitat
        self._board = board
        self._cell = board.cell(cell)

    @property
    def node_id(self) -> str:
        return self._habitat.node

    @property
    def host(self) -> str:
        """Where the rest of the cluster reaches this node: loopback, on a private cluster."""
        return self._habitat.host

    @property
    def resources(self) -> dict[str, float]:
        return to_public(dict(self._habitat.seat.shape.needs))

    @property
    def draining(self) -> bool:
        """Whether its node is draining, or it is about to be preempted."""
        return self._board.draining or bool(self._cell[NOTICE])

    def __repr__(self) -> str:
        return f"<Context node_id={self.node_id!r} attempt={self.attempt} {self.resources}>"


current: Context | None = None
habitat: Habitat | None = None


def context() -> Context:
    """Inside a task or actor: its node, attempt (from 1), resources, GPUs and any drain."""
    if current is None:
        raise EbbtideError("ebbtide.context() only works inside a task or an actor")
    return current
