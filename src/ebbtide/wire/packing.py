"""Python objects as bytes.

A small value is a plain pickle. A large one is a header, the pickle, and then each large buffer
on its own, aligned, so that arrays can be read where they lie without a copy.
"""

import copyreg
import functools
import hashlib
import importlib
import marshal
import pickle
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle

from ebbtide.model import resources
from ebbtide.model.errors import PayloadTooLarge
from ebbtide.model.messages import INLINE_BYTES, Piece
from ebbtide.wire import classes

# A script has the second name in a process that `multiprocessing` has spawned.
MAIN = ("__main__", "__mp_main__")
if getattr(sys.modules.get(MAIN[1]), "__name__", None) == MAIN[1]:
    cloudpickle.register_pickle_by_value(sys.modules[MAIN[1]])

PROTOCOL = 5
PIECE_BYTES = 512 * 1024
# These refer to no class or function, so plain pickle, which is much faster, is right for them.
SCALARS = frozenset({int, float, bool, type(None)})
CACHED_FUNCTION = type(functools.cache(len))
# Nothing can change these, so they need no copy of their own among the items of a `map`.
ATOMS = SCALARS | {str, bytes}

_PICKLE_MARK = pickle.PROTO[0]
_WRITABLE, _READ_ONLY = 0, 1
_METHODS = (MethodType, BuiltinMethodType)
_CODE_KINDS = (type, FunctionType, CACHED_FUNCTION, *_METHODS)
_SPECIAL = cloudpickle.Pickler.dispatch_table.maps[0]
_ALIGNMENT = 64
_SEPARATE_BYTES = 16 * 1024
_REUSE_BYTES = 4096  # A pickler's memo never shrinks, and clearing a large one is slow.

Chunk = bytes | memoryview
# Says how to pickle an object, as `reducer_override` does, and may note something in the list.
# Unless the object is code, declining it declines all of its type.
Reducer = Callable[[Any, list[Any]], Any]


class Parts:
    """A large value that still points into the object that it was packed from."""

    def __init__(self, stream: list[Chunk], buffers: list[memoryview], read_only: bool) -> None:
        sections: list[list[Chunk]] = [stream]
        sections += ([buffer] for buffer in buffers)
        sizes = [sum(map(len, section)) for section in sections]
        header = struct.pack(
            f"<BQ{len(sizes)}Q", (_WRITABLE, _READ_ONLY)[read_only], len(sizes), *sizes
        )
        self.chunks: list[Chunk] = [header]
        self.size = len(header)
        for size, chunks in zip(sizes, sections, strict=True):
            padding = -self.size % _ALIGNMENT
            self.chunks += (bytes(padding), *chunks)
            self.size += padding + size

    def check(self, what: str, limit: int) -> None:
        if self.size > limit:
            raise PayloadTooLarge(
                f"{what} takes {self.size:,} bytes ({resources.format_size(self.size)}), and the "
                f"limit is {limit:,}; raise it with Client(max_payload=...)"
            )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, reducer: Reducer, separate_bytes: int) -> None:
        self.stream: list[Any] = []
        self.buffers: list[memoryview] = []
        self.notes: list[Any] = []
        self.plain: set[type] = set()  # Met already, and of no interest. Most objects are.
        self._reducer = reducer
        # cloudpickle's own table is slow to miss in, so `_reduce` looks there once for each type.
        self.dispatch_table = copyreg.dispatch_table
        super().__init__(_Sink(self.stream), PROTOCOL, _separator(self.buffers, separate_bytes))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in self.plain:
            return NotImplemented
        reduced = self._reduce(obj)
        if reduced is NotImplemented and not isinstance(obj, _CODE_KINDS):
            self.plain.add(type(obj))
        return reduced

    def _reduce(self, obj: Any) -> Any:
        reduced = self._reducer(obj, self.notes)
        if reduced is not NotImplemented:
            return reduced
        if type(obj) is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (_marshalled(obj, obj.co_filename),)
        if module := published_in(obj):  # By value, every worker would repeat one random stream.
            return _published, (module, obj.__name__)
        if type(obj) is weakref.WeakKeyDictionary:  # Such as that of `functools.singledispatch`.
            return weakref.WeakKeyDictionary, (), None, None, iter(obj.items())
        if type(obj) is CACHED_FUNCTION and _is_local(obj):  # Pickled by name, if left alone.
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if type(obj) is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return type(obj), (obj.func,), {"attrname": obj.attrname}
        reduced = super().reducer_override(obj)
        if isinstance(obj, type):
            return classes.amended(obj, reduced)
        if reduced is NotImplemented and type(obj) in _SPECIAL:
            return _SPECIAL[type(obj)](obj)
        return reduced


@functools.lru_cache(maxsize=4096)
def _marshalled(code: CodeType, filename: str) -> bytes:
    """Cached, since the bytes vary from one call to the next. Equal code may differ in its file."""
    return marshal.dumps(code)


def _is_local(obj: Any) -> bool:
    return bool(obj.__module__ in MAIN or "<locals>" in obj.__qualname__)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Sink:
    def __init__(self, stream: list[Any]) -> None:
        self.write = stream.append


def _separator(buffers: list[memoryview], least: int) -> Callable[[pickle.PickleBuffer], bool]:
    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= least:
            buffers.append(raw)
        return len(raw) < least

    return in_band


class Packer:
    """Safe from many threads, and from within itself."""

    def __init__(self, reducer: Reducer, read_only: bool = False) -> None:
        self._reducer = reducer
        self._read_only = read_only  # Whether arrays are, once unpacked.
        self._idle: list[_Pickler] = []

    def pack(self, obj: Any) -> tuple[bytes | Parts, list[Any]]:
        """The packed object, and what the reducer noted. Bytes are at most INLINE_BYTES long."""
        try:
            pickler = self._idle.pop()
        except IndexError:
            pickler = _Pickler(self._reducer, 0 if self._read_only else _SEPARATE_BYTES)
        pickler.dump(obj)
        stream, notes = pickler.stream, pickler.notes
        if len(stream) == 1 and not pickler.buffers and len(data := stream[0]) <= _REUSE_BYTES:
            stream.clear()
            pickler.notes = []
            pickler.plain.clear()
            pickler.globals_ref.clear()
            pickler.clear_memo()
            self._idle.append(pickler)
            return data, notes
        chunks = [memoryview(chunk).cast("B") for chunk in stream]
        parts = Parts(list(chunks), pickler.buffers, self._read_only)
        if parts.size > INLINE_BYTES:
            return parts, notes
        return b"".join(parts.chunks if pickler.buffers else chunks), notes


def digest(packed: bytes | Parts) -> bytes:
    total = hashlib.sha256()
    for chunk in packed.chunks if isinstance(packed, Parts) else (packed,):
        total.update(chunk)
    return total.digest()


def is_read_only(data: Any) -> bool:
    return bool(data[0] == _READ_ONLY)


def is_flat(obj: Any) -> bool:
    return type(obj) is tuple and ATOMS.issuperset(map(type, obj))


def seal(packed: bytes | Parts) -> list[Any]:
    """One item of a `map`, packed apart so that it can neither change nor fail with the others."""
    if isinstance(packed, bytes):
        return [packed]
    return [pickle.PickleBuffer(bytearray().join(packed.chunks))]


def published_in(obj: Any) -> str | None:
    """The module that offers this bound method as a function, as `random` does `random`."""
    owner = getattr(obj, "__self__", None) if type(obj) in _METHODS else None
    module = type(owner).__module__
    found = owner is not None and getattr(sys.modules.get(module), obj.__name__, None) is obj
    return module if found and module not in MAIN else None


def _published(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def unpack(data: Any) -> Any:
    """Arrays share memory with `data`, unless they must be writable and it is not."""
    if data[0] == _PICKLE_MARK:
        return pickle.loads(data)
    view = memoryview(data)
    (count,) = struct.unpack_from("<Q", view, 1)
    if is_read_only(view):
        view = view.toreadonly()
    elif view.readonly and count > 1:
        view = memoryview(bytearray(view))
    offset, sections = 9 + 8 * count, []
    for size in struct.unpack_from(f"<{count}Q", view, 9):
        offset += -offset % _ALIGNMENT
        sections.append(view[offset : offset + size])
        offset += size
    return pickle.loads(sections[0], buffers=sections[1:])


def pieces(key: int, size: int, chunks: Iterable[Chunk]) -> Iterator[Piece]:
    offset = 0
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE_BYTES):
            data = memoryview(chunk)[start : start + PIECE_BYTES]
            yield Piece(key, size, offset, data)
            offset += len(data)
