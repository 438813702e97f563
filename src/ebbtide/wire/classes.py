"""Classes that travel by value. One that a process already has is not changed by a pickle of it.

Otherwise an instance in a result could overwrite a script's class, and one in an argument the
class-level state of an actor. Only a worker that runs tasks chooses to define a class again.
"""

import contextlib
import enum
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

Definitions = dict[type, Callable[[], None]]  # For each class, what gives it its attributes.

_WITH_SETTER = 6  # The length of a reduction whose last item sets the state.
_OF_EVERY_MEMBER = frozenset({"_name_", "_value_", "_sort_order_", "__objclass__"})
_defined: "weakref.WeakSet[type]" = weakref.WeakSet()
_thread = threading.local()


def amended(cls: type, reduced: Any) -> Any:
    """cloudpickle's reduction of a class, with its attributes set by the rule above."""
    if type(reduced) is not tuple or len(reduced) != _WITH_SETTER:
        return reduced
    _defined.add(cls)
    make, arguments, state, *_, set_state = reduced
    return make, arguments, (set_state, state, _members(cls)), None, None, _define


def _members(cls: type) -> dict[str, dict[str, Any]]:
    """cloudpickle keeps only the name and the value of an enum's member."""
    members = cls.__members__.items() if issubclass(cls, enum.Enum) else ()
    return {
        name: {key: value for key, value in vars(member).items() if key not in _OF_EVERY_MEMBER}
        for name, member in members
    }


def _define(cls: type, details: tuple[Any, ...]) -> None:
    define = partial(_set_attributes, cls, *details)
    if (found := getattr(_thread, "found", None)) is not None:
        found[cls] = define
    if cls not in _defined:
        define()
        _defined.add(cls)


def _set_attributes(cls: Any, set_state: Any, state: Any, members: dict[str, Any]) -> None:
    set_state(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


@contextlib.contextmanager
def noting_definitions() -> Iterator[Definitions]:
    """Those in whatever this thread unpickles meanwhile."""
    outer, _thread.found = getattr(_thread, "found", None), {}
    try:
        yield _thread.found
    finally:
        _thread.found = outer
