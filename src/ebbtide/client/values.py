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
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ebbtide.client.future import Future
from ebbtide.client.recent import Recent
from ebbtide.client.snapshot import Snapshot, travels_by_value
from ebbtide.model.messages import INLINE_BYTES
from ebbtide.wire import references
from ebbtide.wire.memory import Memory, read
from ebbtide.wire.packing import CACHED_FUNCTION, PROTOCOL, SCALARS, Packer, Parts, digest, unpack
from ebbtide.wire.regions import Region

_numbers = itertools.count(1)
_tokens: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()


class _Version:
    """A class as it was when it was sent. It lasts for as long as any blob defines it so."""

    def __init__(self, cls: type) -> None:
        token = _tokens.setdefault(cls, next(_numbers))
        references.classes[token] = cls
        self.snapshot = Snapshot(cls)
        self.stated = references.ClassVersion(cls, token, next(_numbers))


class Blob:
    __slots__ = (
        "__weakref__",
        "_release",
        "classes",
        "code",
        "data",
        "key",
        "needs",
        "size",
        "title",
    )

    def __init__(self, release: Callable[[int, object], None]) -> None:
        self.key = next(_numbers)
        self.data: bytes | Region = b""
        self.size = 0  # Zero until the future that it stands for has finished.
        self.needs: tuple[Blob, ...] = ()  # All that it refers to, however indirectly.
        self.code: Any = None  # The function or class that it holds.
        self.classes: Sequence[_Version] = ()  # Kept alive, since results may refer to them.
        self.title = ""
        self._release = release

    def __bytes__(self) -> bytes:
        return self.data if isinstance(self.data, bytes) else b"".join(read(self.data))

    def __del__(self) -> None:
        self._release(self.key, self.data)


class Input(NamedTuple):
    """A future among a call's arguments."""

    future: concurrent.futures.Future[Any]
    blob: Blob


class Shared:
    """A value that `put` has fixed. As an argument, or inside one, it stands for that value."""

    immutable = True

    def __init__(self, blob: Blob, values: "Values") -> None:
        self.blob = blob
        self.values = values

    def get(self) -> Any:
        """The value, as a task would see it."""
        blobs = {blob.key: blob for blob in (self.blob, *self.blob.needs)}

        def load(key: int) -> Any:
            data = blobs[key].data
            return blobs[key].code or unpack(
                data if isinstance(data, bytes) else data.lend().view()
            )

        outer, references.here.load = getattr(references.here, "load", None), load
        try:
            return load(self.blob.key)
        finally:
            references.here.load = outer

    def __reduce__(self) -> tuple[Any, ...]:
        """Anywhere but in a call of its own client, such as in a task's result, it is a copy."""
        return operator.getitem, ((self.get(),), 0)

    def __repr__(self) -> str:
        return f"<ebbtide.Shared of {self.blob.size:,} bytes>"


class _Definition(NamedTuple):
    snapshot: Snapshot
    blobs: tuple[Blob, ...]


class Values:
    def __init__(self, source: object, max_payload: int, release: Callable[[int], None]) -> None:
        self.memory = Memory()
        self._source = source
        self._max_payload = max_payload
        self._on_release = release
        self._data_packer = Packer(self._reduce_data)
        self._shared_packer = Packer(self._reduce_data, read_only=True)
        self._code_packer = Packer(self._reduce_code)
        self._definitions: Recent[Any, _Definition] = Recent()
        self._by_digest: weakref.WeakValueDictionary[bytes, Blob] = weakref.WeakValueDictionary()
        self._versions: weakref.WeakValueDictionary[int, _Version] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def call(
        self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Blob, ...], bytes, list[Any] | None]:
        """The function, the payload, and any blobs and inputs that either refers to."""
        if type(fn) is not FunctionType:
            if type(fn) is functools.partial:
                return self.call(fn.func, fn.args + args, fn.keywords | kwargs)
            if not _is_definition(fn):  # It has state, so it travels like an argument.
                fn, args = operator.call, (fn, *args)
        function = self.definition(fn)
        if not kwargs and SCALARS.issuperset(map(type, args)) and not function[0].needs:
            payload = pickle.dumps((args, None), PROTOCOL)
            if len(payload) <= INLINE_BYTES:
                return function, payload, None
        payload, notes = self.payload((args, kwargs))
        return function, payload, [*notes, *function[0].needs]

    def payload(self, obj: Any) -> tuple[bytes, list[Any]]:
        packed, notes = self._data_packer.pack(obj)
        if isinstance(packed, bytes):
            return packed, notes
        blob = self._fix(Blob(self._release), packed, [], "the call's arguments")
        return pickle.dumps(_Reference(blob.key), PROTOCOL), [*notes, blob]

    def small_payload(self, obj: Any) -> bytes | None:
        packed, _ = self._data_packer.pack(obj)
        return packed if isinstance(packed, bytes) else None

    def fill(self, blob: Blob, value: Any) -> None:
        """Give a future's blob its value."""
        if not blob.size:
            self._fix(blob, *self._data_packer.pack(value), "a future's value")

    def put(self, value: Any) -> Shared:
        blob = self._fix(Blob(self._release), *self._shared_packer.pack(value), "a shared value")
        return Shared(blob, self)

    def definition(self, obj: Any) -> tuple[Blob, ...]:
        """A function or class as it is now. The same blob for as long as nothing has changed."""
        key = obj if type(obj) is MethodName else id(obj)
        known = self._definitions.get(key)
        if known is None or not known.snapshot.unchanged():
            snapshot = Snapshot(obj)
            known = _Definition(snapshot, self._code(obj, reusable=not snapshot.stateful))
            if not known.blobs[0].needs:  # The cache must not keep a shared value alive.
                with self._lock:
                    self._definitions.keep(key, known, known.blobs[0].size)
        return known.blobs

    def mapped(self, fn: Any) -> tuple[Blob, ...]:
        """The function of a `map`. One that has state is loaded once for that map alone."""
        return self.definition(fn) if _is_definition(fn) else self._code(fn, True, next(_numbers))

    def clear(self) -> None:
        self._definitions.clear()
        self._versions.clear()
        self.memory.close()

    def _code(self, obj: Any, reusable: bool, salt: int = 0) -> tuple[Blob, ...]:
        packed, notes = self._code_packer.pack(references.Code(obj, reusable, []))
        if versions := [self._version(note) for note in notes if type(note) is not Blob]:
            code = references.Code(obj, reusable, [version.stated for version in versions])
            packed, _ = self._code_packer.pack(code)
        name = digest(packed) + salt.to_bytes(8)
        blob = self._by_digest.get(name)
        if blob is None:
            needs, what = (
                [n for n in notes if type(n) is Blob],
                "the function, with all that it uses,",
            )
            blob = self._by_digest[name] = self._fix(Blob(self._release), packed, needs, what)
            blob.code = obj if isinstance(obj, type) else None
            blob.title, blob.classes = _title(obj), versions
        return (blob,)

    def _fix(self, blob: Blob, packed: bytes | Parts, notes: list[Any], what: str) -> Blob:
        """Copy the bytes, so that later changes to the object change nothing remote."""
        if any(type(note) is Input for note in notes):
            raise TypeError(f"{what} cannot hold a future")
        if isinstance(packed, Parts):
            packed.check(what, self._max_payload)
        blob.needs = tuple(dict.fromkeys(n for note in notes for n in (note, *note.needs)))
        blob.data = packed if isinstance(packed, bytes) else self.memory.copy(packed)
        blob.size = len(blob.data)
        return blob

    def _release(self, key: int, data: object) -> None:
        if isinstance(data, Region):
            self.memory.recycle(data)
        self._on_release(key)

    def _version(self, cls: type) -> _Version:
        with self._lock:
            known = self._versions.get(id(cls))
            if known is None or not known.snapshot.unchanged():
                known = self._versions[id(cls)] = _Version(cls)
            return known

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
            return self._reduce_shared(obj, notes)
        return references.value, (blob.key,)

    def _reduce_code(self, obj: Any, notes: list[Any]) -> Any:
        if isinstance(obj, type) and travels_by_value(obj):
            notes.append(obj)
        return self._reduce_shared(obj, notes)

    def _reduce_shared(self, obj: Any, notes: list[Any]) -> Any:
        if type(obj) is not Shared:
            return NotImplemented
        if obj.values is not self:
            return obj.__reduce__()
        notes.append(obj.blob)
        return references.value, (obj.blob.key,)


class MethodName(str):
    """In place of a function, for a call to an actor."""

    immutable = True

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Reference(int):
    def __reduce__(self) -> tuple[Any, ...]:
        return references.value, (int(self),)


def _title(fn: Any) -> str:
    if type(fn) is functools.partial:
        return _title(fn.func)
    if type(fn) is MethodName:
        return str(fn)
    return str((fn if _is_definition(fn) else type(fn)).__qualname__)


def _is_definition(fn: Any) -> bool:
    if type(fn) is BuiltinFunctionType:
        return isinstance(fn.__self__, ModuleType)
    return type(fn) in (FunctionType, CACHED_FUNCTION, MethodName) or isinstance(fn, type)
