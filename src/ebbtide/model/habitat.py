from collections.abc import Callable

from msgspec import Struct, field

from ebbtide.model.messages import Seat, Welcome
from ebbtide.model.shape import Shape


class Habitat(Struct):
    """What a client inside a worker needs in order to join the cluster that it runs on."""

    head: str = ""
    uploads: str = ""  # The folder that uploads are unpacked in.
    upload: str | None = None
    node: str = ""
    node_address: str = ""
    host: str = ""
    worker: str = ""
    root: str = ""
    max_payload: int = 0
    seat: Seat = field(default_factory=lambda: Seat(Shape(()), ()))
    terms: Welcome | None = None
    answered: int = 0
    # Set by that client. Before a task ends, it waits for the task's calls, or cancels them.
    settle: Callable[[bool], None] | None = None
    busy: Callable[[], bool] = bool
