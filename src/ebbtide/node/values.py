"""A worker's copies of its client's functions, classes and large values."""

from typing import Any

from ebbtide.wire import references
from ebbtide.wire.packing import Packer, unpack
from ebbtide.wire.regions import Region


class Values:
    def __init__(self) -> None:
        self.packer = Packer(self._reduce)  # For results.
        self.plain: dict[int, Any] = {}  # Loaded code that defines no class.
        self._with_classes: dict[int, references.Code] = {}
        self._stored: dict[int, bytes | Region] = {}
        self._versions: dict[type, references.ClassVersion] = {}

    def store(self, key: int, data: bytes | Region) -> None:
        self._stored[key] = data

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            for table in (self._stored, self.plain, self._with_classes):
                table.pop(key, None)

    def load(self, key: int) -> Any:
        """Code stays loaded. Data is loaded afresh, so that no call sees another's changes."""
        if key in self.plain:
            return self.plain[key]
        code = self._with_classes.get(key)
        # Loading a class changes it in place, so other code may have left another version.
        if code is not None and all(self._versions[c.cls] == c for c in code.classes):
            return code.obj
        data = self._stored[key]
        loaded = unpack(data.view() if isinstance(data, Region) else data)
        if type(loaded) is not references.Code:
            return loaded
        self._versions |= {version.cls: version for version in loaded.classes}
        if loaded.reusable and loaded.classes:
            self._with_classes[key] = loaded
        elif loaded.reusable:
            self.plain[key] = loaded.obj
        return loaded.obj

    def _reduce(self, obj: Any, notes: list[Any]) -> Any:
        if isinstance(obj, type) and (version := self._versions.get(obj)):
            return references.own_class, (version.token,)
        return NotImplemented

    def as_caller(self) -> None:
        """Let what `packer` made be unpacked here too, to check that it survives the trip."""
        references.classes.update({v.token: cls for cls, v in self._versions.items()})
