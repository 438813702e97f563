"""What a pickle calls to get something that was sent apart from it.

Functions, classes, large arguments and the values of futures cross to a worker once, under a
key. In the other direction, a class goes back as a token for the caller's own class.
"""

import threading
import weakref
from typing import Any, NamedTuple

# `here.load` gives this thread the value that has a key.
here = threading.local()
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
    return here.load(key)


def own_class(token: int) -> type:
    if (cls := classes.get(token)) is None:
        raise LookupError("it refers to a local class that this process no longer has")
    return cls
