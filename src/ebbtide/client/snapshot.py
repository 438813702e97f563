"""A cheap test of whether a function or class would still pickle to the same thing.

Pickling a function from a script or notebook takes far longer than the rest of a call. Nearly
all that it refers to cannot change in place, so comparing identities is enough; only the rest
has to be pickled again.
"""

import dis
import enum
import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import cloudpickle

from ebbtide.wire.packing import CACHED_FUNCTION, Packer, digest, published_in

_ATOMS = frozenset(
    {int, float, complex, bool, str, bytes, range, type(None), type(...), re.Pattern}
    | {CodeType, GetSetDescriptorType, MemberDescriptorType}
)
_MISSING = object()
_SIZES: dict[int, int] = {}


def travels_by_value(obj: Any) -> bool:
    """Whether a worker could not import it by name. Errs towards yes, which is only slower."""
    module = getattr(obj, "__module__", None)
    if module == "__main__" or module not in sys.modules or _registered(module):
        return True
    found: Any = sys.modules[module]
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not obj and module != "builtins"


def _registered(module: str) -> bool:
    names = cloudpickle.list_registry_pickle_by_value()
    return any(module == name or module.startswith(f"{name}.") for name in names)


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    return frozenset(_find_global_names(code))


def _find_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_global_names(constant)


@functools.lru_cache(maxsize=4096)
def _rebinds_cells(code: CodeType) -> bool:
    return any(
        instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        for instruction in dis.get_instructions(code)
    )


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _interned_size(mapping: Mapping[str, Any]) -> int:
    """Equal sizes as the same object, since a snapshot compares by identity."""
    size = len(mapping)
    return _SIZES.setdefault(size, size)


def is_code(obj: Any) -> bool:
    return type(obj) is FunctionType or isinstance(obj, type)


def _is_immutable(obj: Any) -> bool:
    kind = type(obj)
    return kind.__module__ == "ebbtide.client.values" and getattr(kind, "immutable", False)


def _by_identity(obj: Any, notes: list[Any]) -> Any:
    if _is_immutable(obj) or (is_code(obj) and travels_by_value(obj)):
        notes.append(obj)
        return int, (id(obj),)
    return NotImplemented


_fingerprinter = Packer(_by_identity)


class Snapshot:
    def __init__(self, obj: Any) -> None:
        self._subject = obj  # Held, so that its id is not reused.
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._mutables: list[Any] = []  # What can change in place, and so must be pickled again.
        self._fingerprint = b""
        # Whether a call could change the object itself, or what its closure holds.
        self.stateful = self._visit(obj)
        count = 0
        while count < len(self._mutables):
            count = len(self._mutables)
            packed, code = _fingerprinter.pack(self._mutables)
            self._fingerprint = digest(packed)
            self._visit(tuple(code))

    def unchanged(self) -> bool:
        return all(map(operator.is_, map(operator.call, self._readers), self._values)) and (
            not self._mutables
            or digest(_fingerprinter.pack(self._mutables)[0]) == self._fingerprint
        )

    def _watch(self, reader: Callable[[], Any]) -> Any:
        value = reader()
        self._readers.append(reader)
        self._values.append(value)
        return value

    def _visit(self, obj: Any) -> bool:
        """Watch all that the object leads to. True if it can itself change in place."""
        kind = type(obj)
        if kind in _ATOMS or obj is _MISSING:
            return False
        if kind in (tuple, frozenset):
            return sum(map(self._visit, obj)) > 0
        if is_code(obj):
            if id(obj) in self._seen or not travels_by_value(obj):
                return False
            self._seen[id(obj)] = obj
            return self._visit_function(obj) if kind is FunctionType else self._visit_class(obj)
        if kind is CACHED_FUNCTION:
            return self._visit(obj.__wrapped__)
        if kind is property:
            return self._visit((obj.fget, obj.fset, obj.fdel))
        if kind in (staticmethod, classmethod):
            return self._visit(obj.__func__)
        if isinstance(obj, enum.Enum):
            return self._visit(kind)
        if published_in(obj) or _is_immutable(obj):
            return False
        if kind is BuiltinFunctionType and isinstance(obj.__self__, ModuleType | None):
            return False
        if kind is ModuleType and obj.__name__ in sys.modules and not _registered(obj.__name__):
            # The pickle names the submodules in use, and importing one adds to the package.
            if hasattr(obj, "__path__"):
                self._watch(partial(_interned_size, vars(obj)))
            return False
        self._mutables.append(obj)
        return True

    def _visit_function(self, function: FunctionType) -> bool:
        code = self._watch(partial(getattr, function, "__code__"))
        self._visit(self._watch(partial(getattr, function, "__defaults__")))
        if code.co_kwonlyargcount:
            self._visit_mapping(self._watch(partial(getattr, function, "__kwdefaults__")) or {})
        self._visit_mapping(vars(function))
        for name in sorted(_global_names(code)):
            self._visit(self._watch(partial(function.__globals__.get, name, _MISSING)))
        cells = tuple(self._watch(partial(_contents, cell)) for cell in function.__closure__ or ())
        return self._visit(cells) or _rebinds_cells(code)

    def _visit_class(self, cls: type) -> bool:
        self._visit((type(cls), *self._watch(partial(getattr, cls, "__bases__"))))
        self._visit_mapping(vars(cls))
        return False

    def _visit_mapping(self, mapping: Mapping[str, Any]) -> None:
        self._watch(partial(_interned_size, mapping))
        for name in list(mapping):
            value = self._watch(partial(mapping.get, name, _MISSING))
            # The tables that dataclasses, enums and ABCs keep are fixed when the class is made.
            machinery = name[0] == name[-1] == "_" or name == "_abc_impl"
            if callable(value) or isinstance(value, classmethod | property) or not machinery:
                self._visit(value)
