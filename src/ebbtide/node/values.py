"""A worker's copies of one client's functions, classes and large values."""

import itertools
import resource
from collections.abc import Container
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from ebbtide.wire import classes, memory, references
from ebbtide.wire.packing import Packer, is_read_only, unpack
from ebbtide.wire.regions import Region

MAX_MAPPINGS = 512  # Each holds a file open, and `select` takes none numbered 1,024 or more.


class _Loaded(NamedTuple):
    """Code that defines classes."""

    code: references.Code
    definitions: classes.Definitions
    serial: int


# For each class, the token and version that it has now, and the serial of the code that gave them.
_applied: WeakKeyDictionary[type, tuple[tuple[int, ...], int]] = WeakKeyDictionary()
_serials = itertools.count()
# In a recursion, many nested clients send the same function.
_functions: WeakValueDictionary[bytes, FunctionType] = WeakValueDictionary()


class Values:
    redefines = True  # Not in an actor, whose classes are part of its state.

    def __init__(self) -> None:
        self.packer = Packer(self._reduce)  # For results.
        # Those that this client sent, each with its token.
        self.classes: WeakKeyDictionary[type, int] = WeakKeyDictionary()
        self.takes_files = False
        self._plain: dict[int, Any] = {}  # Loaded code that defines no class.
        self._with_classes: dict[int, _Loaded] = {}
        self._stored: dict[int, bytes | Region] = {}
        self._of_function: Container[type] = ()  # No argument may define these again.
        self._loads = 0

    def store(self, key: int, data: bytes | Region) -> None:
        self._stored[key] = data

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            for table in (self._stored, self._plain, self._with_classes):
                table.pop(key, None)

    def function(self, key: int) -> Any:
        """That of a task which is about to start."""
        self._of_function = ()
        return self.load(key, to_call=True)

    def load(self, key: int, to_call: bool = False) -> Any:
        """Code stays loaded. Data is loaded afresh, so that no call sees another's changes."""
        if key in self._plain:
            return self._plain[key]
        if key in self._with_classes:
            return self._apply(self._with_classes[key], to_call)
        data: Any = self._stored[key]
        self._loads += 1
        if type(data) is bytes and (function := _functions.get(data)):
            return self._plain.setdefault(key, function)
        loads = self._loads
        if isinstance(data, Region):
            data = memory.adopt(data, _most_mappings(), not is_read_only(data.first_byte()))
        with classes.noting_definitions() as definitions:
            code = unpack(data)
        if type(code) is not references.Code:
            return code
        if code.classes:
            self.classes.update({known.cls: known.token for known in code.classes})
            loaded = _Loaded(code, definitions, next(_serials))
            if code.reusable:
                self._with_classes[key] = loaded
            return self._apply(loaded, to_call)
        if code.reusable:
            self._plain[key] = code.obj
            # Unless it refers to other values, whose keys mean something only to this client.
            if type(code.obj) is FunctionType and type(data) is bytes and loads == self._loads:
                _functions[data] = code.obj
        return code.obj

    def _apply(self, loaded: _Loaded, to_call: bool) -> Any:
        """Make its classes as they were sent. Those of a function must also share its globals."""
        for known in loaded.code.classes if self.redefines else ():
            version, serial = _applied.get(known.cls, ((), -1))
            differs = serial != loaded.serial if to_call else version != known[1:]
            if differs and known.cls in loaded.definitions and known.cls not in self._of_function:
                loaded.definitions[known.cls]()
                _applied[known.cls] = known[1:], loaded.serial
        if to_call:
            self._of_function = loaded.definitions
        return loaded.code.obj

    def _reduce(self, obj: Any, notes: list[Any]) -> Any:
        if isinstance(obj, type) and (token := self.classes.get(obj)):
            return references.own_class, (token,)
        return NotImplemented

    def as_caller(self) -> None:
        """Let what `packer` made be unpacked here too, to check that it survives the trip."""
        references.classes.update({token: cls for cls, token in self.classes.items()})


def _most_mappings() -> int:
    """An actor may keep any number of large arguments, and must still have files to spare."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, MAX_MAPPINGS)
