"""A worker's copies of one client's functions, classes and large values."""

import resource
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from ebbtide.wire import memory, references
from ebbtide.wire.packing import Packer, is_read_only, unpack
from ebbtide.wire.regions import Region

MAX_MAPPINGS = 16_384  # A quarter of what Linux allows a process by default.

# Loading a class changes it in place, so whoever loaded it last decides what it is now.
_applied: WeakKeyDictionary[type, tuple[int, int]] = WeakKeyDictionary()
# In a recursion, many nested clients send the same function.
_functions: WeakValueDictionary[bytes, FunctionType] = WeakValueDictionary()


class Values:
    def __init__(self) -> None:
        self.packer = Packer(self._reduce)  # For results.
        # Those that this client sent, each with its token.
        self.classes: WeakKeyDictionary[type, int] = WeakKeyDictionary()
        self.takes_files = False
        self._plain: dict[int, Any] = {}  # Loaded code that defines no class.
        self._with_classes: dict[int, references.Code] = {}
        self._stored: dict[int, bytes | Region] = {}
        self._loads = 0

    def store(self, key: int, data: bytes | Region) -> None:
        self._stored[key] = data

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            for table in (self._stored, self._plain, self._with_classes):
                table.pop(key, None)

    def load(self, key: int) -> Any:
        """Code stays loaded. Data is loaded afresh, so that no call sees another's changes."""
        if key in self._plain:
            return self._plain[key]
        code = self._with_classes.get(key)
        if code is not None and all(_applied[known.cls] == known[1:] for known in code.classes):
            return code.obj
        data: Any = self._stored[key]
        self._loads += 1
        if type(data) is bytes and (function := _functions.get(data)):
            return self._plain.setdefault(key, function)
        loads = self._loads
        if isinstance(data, Region):
            data = memory.adopt(data, _most_mappings(), not is_read_only(data.first_byte()))
        loaded = unpack(data)
        if type(loaded) is not references.Code:
            return loaded
        for known in loaded.classes:
            self.classes[known.cls], _applied[known.cls] = known.token, known[1:]
        if loaded.reusable and loaded.classes:
            self._with_classes[key] = loaded
        elif loaded.reusable:
            self._plain[key] = loaded.obj
            # Unless it refers to other values, whose keys mean something only to this client.
            if type(loaded.obj) is FunctionType and type(data) is bytes and loads == self._loads:
                _functions[data] = loaded.obj
        return loaded.obj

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
