"""Turning a call's function and arguments into bytes, at the moment of the call.

Whatever is large or is used again (functions, classes, the values of futures) becomes a `Blob`,
which crosses to each node once and is forgotten there when the last call drops it.
"""

import concurrent.futures
import functools
import itertools
import operator
import pickle
import threading
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ebbtide.client.future import Future
from ebbtide.client.snapshot import Snapshot, travels_by_value
from ebbtide.model.messages import INLINE_BYTES
from ebbtide.wire import references
from ebbtide.wire.packing import CACHED_FUNCTION, PROTOCOL, SCALARS, Packer, Parts, digest

# Past either limit the oldest functions are dropped, and are pickled again if they come back.
MAX_CACHED_DEFINITIONS = 1024
MAX_CACHED_BYTES = 256 * 1024 * 1024

_numbers = itertools.count(1)
_tokens: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()


class Blob:
    __slots__ = ("__weakref__", "_release", "data", "key", "needs")

    def __init__(self, release: Callable[[int], None], data: bytes = b"") -> None:
        self.key = next(_numbers)
        self.data = data  # Empty until the future that it stands for has finished.
        self.needs: tuple[Blob, ...] = ()
        self._release = release

    def __del__(self) -> None:
        self._release(self.key)


class Input(NamedTuple):
    """A future among a call's arguments."""

    future: concurrent.futures.Future[Any]
    blob: Blob


class _Definition(NamedTuple):
    obj: Any  # Held, so that its id is not reused.
    snapshot: Snapshot
    blobs: tuple[Blob]


class Values:
    def __init__(self, source: object, max_payload: int, release: Callable[[int], None]) -> None:
        self._source = source
        self._max_payload = max_payload
        self._release = release
        self._data_packer = Packer(self._reduce_data)
        self._code_packer = Packer(_note_classes)
        self._definitions: dict[int, _Definition] = {}
        self._by_digest: weakref.WeakValueDictionary[bytes, Blob] = weakref.WeakValueDictionary()
        self._versions: dict[type, tuple[Snapshot, references.ClassVersion]] = {}
        self._cached_bytes = 0
        self._lock = threading.RLock()

    def call(
        self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Blob], bytes, list[Any] | None]:
        """The function, the payload, and any blobs and inputs that the payload refers to."""
        if type(fn) is not FunctionType:
            if type(fn) is functools.partial:
                return self.call(fn.func, fn.args + args, fn.keywords | kwargs)
            if not _is_definition(fn):  # It has state, so it travels like an argument.
                fn, args = operator.call, (fn, *args)
        function = self.definition(fn)
        if not kwargs and SCALARS.issuperset(map(type, args)):
            payload = pickle.dumps((args, None), PROTOCOL)
            if len(payload) <= INLINE_BYTES:
                return function, payload, None
        return function, *self.payload((args, kwargs))

    def payload(self, obj: Any) -> tuple[bytes, list[Any]]:
        packed, notes = self._data_packer.pack(obj)
        if isinstance(packed, bytes):
            return packed, notes
        blob = Blob(self._release, self._fix(packed, "the call's arguments"))
        return pickle.dumps(_Reference(blob.key), PROTOCOL), [*notes, blob]

    def small_payload(self, obj: Any) -> tuple[bytes, list[Any]] | None:
        packed, notes = self._data_packer.pack(obj)
        return (packed, notes) if isinstance(packed, bytes) else None

    def fill(self, blob: Blob, value: Any) -> None:
        """Give a future's blob its value."""
        if not blob.data:
            packed, notes = self._data_packer.pack(value)
            if any(type(note) is Input for note in notes):
                raise TypeError("the value of a future that is an argument holds another future")
            blob.needs, blob.data = tuple(notes), self._fix(packed, "a future's value")

    def definition(self, obj: Any) -> tuple[Blob]:
        """A function or class as it is now. The same blob for as long as nothing has changed."""
        known = self._definitions.get(id(obj))
        if known is None or not known.snapshot.unchanged():
            snapshot = Snapshot(obj)
            known = _Definition(obj, snapshot, self.code(obj, reusable=not snapshot.stateful))
            self._remember(known)
        return known.blobs

    def mapped(self, fn: Any) -> tuple[Blob]:
        """The function of a `map`. One that has state is loaded once for that map alone."""
        return self.definition(fn) if _is_definition(fn) else self.code(fn, True, next(_numbers))

    def code(self, obj: Any, reusable: bool, salt: int = 0) -> tuple[Blob]:
        packed, classes = self._code_packer.pack(references.Code(obj, reusable, []))
        if classes:
            versions = [self._version(cls) for cls in classes]
            packed, _ = self._code_packer.pack(references.Code(obj, reusable, versions))
        name = digest(packed) + salt.to_bytes(8)
        blob = self._by_digest.get(name)
        if blob is None:
            data = self._fix(packed, "the function, with all that it refers to,")
            blob = self._by_digest[name] = Blob(self._release, data)
        return (blob,)

    def clear(self) -> None:
        self._definitions.clear()
        self._versions.clear()

    def _fix(self, packed: bytes | Parts, what: str) -> bytes:
        """A copy, so that later changes to the object change nothing remote."""
        if isinstance(packed, bytes):
            return packed
        packed.check(what, self._max_payload)
        return b"".join(packed.chunks)

    def _remember(self, definition: _Definition) -> None:
        with self._lock:
            if old := self._definitions.pop(id(definition.obj), None):
                self._cached_bytes -= len(old.blobs[0].data)
            while self._definitions and (
                len(self._definitions) >= MAX_CACHED_DEFINITIONS
                or self._cached_bytes > MAX_CACHED_BYTES
            ):
                oldest = self._definitions.pop(next(iter(self._definitions)))
                self._cached_bytes -= len(oldest.blobs[0].data)
            self._definitions[id(definition.obj)] = definition
            self._cached_bytes += len(definition.blobs[0].data)

    def _version(self, cls: type) -> references.ClassVersion:
        with self._lock:
            known = self._versions.get(cls)
            if known is None or not known[0].unchanged():
                if len(self._versions) >= MAX_CACHED_DEFINITIONS:
                    del self._versions[next(iter(self._versions))]
                token = _tokens.setdefault(cls, next(_numbers))
                references.classes[token] = cls
                version = references.ClassVersion(cls, token, next(_numbers))
                known = self._versions[cls] = Snapshot(cls), version
            return known[1]

    def _reduce_data(self, obj: Any, notes: list[Any]) -> Any:
        if isinstance(obj, type) and travels_by_value(obj):
            (blob,) = self.definition(obj)
            notes.append(blob)
        elif isinstance(obj, concurrent.futures.Future):
            blob = Blob(self._release)
            if isinstance(obj, Future) and obj.source is self._source:
                blob = obj.blob = obj.blob or blob
            notes.append(Input(obj, blob))
        else:
            return NotImplemented
        return references.value, (blob.key,)


class _Reference(int):
    def __reduce__(self) -> tuple[Any, ...]:
        return references.value, (int(self),)


def _is_definition(fn: Any) -> bool:
    if type(fn) is BuiltinFunctionType:
        return isinstance(fn.__self__, ModuleType)
    return type(fn) in (FunctionType, CACHED_FUNCTION) or isinstance(fn, type)


def _note_classes(obj: Any, notes: list[Any]) -> Any:
    if isinstance(obj, type) and travels_by_value(obj):
        notes.append(obj)
    return NotImplemented
