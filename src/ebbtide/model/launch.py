"""All that a node needs to be told when it starts, apart from the token."""

from msgspec import Struct, json

from ebbtide.model.resources import Amounts


class NodeConfig(Struct, frozen=True, omit_defaults=True):
    heads: list[str]
    total: Amounts
    type: str = "manual"
    labels: dict[str, str] = {}
    id: str | None = None
    manager: str | None = None
    listen: str | None = None
    advertise: str | None = None
    memory_limit: int | None = None  # Enforced on its workers together, if it was declared.
    preload: list[str] = []  # Modules that workers start with,
    preload_after: int = 0  # but for this many first ones.
    patience_s: float = 0.0  # How long it tries to reach the head at first.


def python_command(module: str, argument: object, python: str) -> list[str]:
    """Runs the module's `main`. `-P` keeps the user's files from shadowing what it imports."""
    return [
        python,
        "-P",
        "-c",
        f"from {module} import main; main()",
        json.encode(argument).decode(),
    ]
