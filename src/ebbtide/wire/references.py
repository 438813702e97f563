"""What a pickle calls to get something that was sent apart from it.

Functions, classes, large arguments and the values of futures cross to a worker once, under a
key. In the other direction, a class goes back as a token for the caller's own class.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

# In a worker: loads the value that has this key.
loader: Callable[[int], Any] | None = None
# In a caller: the classes that it has sent by value.
classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


class ClassVersion(NamedTuple):
    cls: type
    token: int
    version: int


class Code(NamedTuple):
    """A value that a worker may keep loaded between calls."""

    obj: Any
    reusable: bool
    classes: list[ClassVersion]  # Those that loading it defines, or redefines.


def value(key: int) -> Any:
    assert loader is not None, "only a worker can load this"
    return loader(key)


def own_class(token: int) -> type:
    return classes[token]
