"""A worker's copies of one client's functions, classes and large values."""

from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from ebbtide.wire import references
from ebbtide.wire.packing import Packer, is_read_only, unpack
from ebbtide.wire.regions import Region

# Loading a class changes it in place, so whoever loaded it last decides what it is now.
_applied: dict[type, references.ClassVersion] = {}
# In a recursion, many nested clients send the same function.
_functions: WeakValueDictionary[bytes, FunctionType] = WeakValueDictionary()


class Values:
    def __init__(self) -> None:
        self.packer = Packer(self._reduce)  # For results.
        self.classes: dict[type, references.ClassVersion] = {}  # Those that this client sent.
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
        if code is not None and all(_applied[known.cls] == known for known in code.classes):
            return code.obj
        data: Any = self._stored[key]
        self._loads += 1
        if type(data) is bytes and (function := _functions.get(data)):
            return self._plain.setdefault(key, function)
        loads = self._loads
        if isinstance(data, Region):
            data = data.view() if is_read_only(data.view()) else data.private_view()
        loaded = unpack(data)
        if type(loaded) is not references.Code:
            return loaded
        for version in loaded.classes:
            self.classes[version.cls] = _applied[version.cls] = version
        if loaded.reusable and loaded.classes:
            self._with_classes[key] = loaded
        elif loaded.reusable:
            self._plain[key] = loaded.obj
            # Unless it refers to other values, whose keys mean something only to this client.
            if type(loaded.obj) is FunctionType and type(data) is bytes and loads == self._loads:
                _functions[data] = loaded.obj
        return loaded.obj

    def _reduce(self, obj: Any, notes: list[Any]) -> Any:
        if isinstance(obj, type) and (version := self.classes.get(obj)):
            return references.own_class, (version.token,)
        return NotImplemented

    def as_caller(self) -> None:
        """Let what `packer` made be unpacked here too, to check that it survives the trip."""
        references.classes.update({known.token: cls for cls, known in self.classes.items()})
