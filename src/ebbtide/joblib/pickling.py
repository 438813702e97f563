"""A batch as bytes, with its large arrays set apart so that each is sent once."""

import concurrent.futures
import copy
import io
import pickle
import sys
import time
import weakref
from functools import cache
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle

import ebbtide

MIN_REPEATED_BYTES = 128 * 1024


class Arrays:
    """The large arrays of one call, each `put` when it is first met."""

    def __init__(self, client: ebbtide.Client, max_nbytes: int | None, writable: bool) -> None:
        self._client = client
        self._max_nbytes = max_nbytes
        self._writable = writable
        self._known: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._repeats: dict[int, tuple[weakref.ref[Any], Any, Any]] = {}

    def stand_in(self, obj: Any) -> Any:
        """What to send in place of the object, or None if it is no large array."""
        kind = type(obj)
        if not hasattr(kind, "nbytes") or not kind.__weakrefoffset__:
            return None
        key, known = id(obj), self._known
        if entry := known.get(key):
            return entry[1]
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(obj, numpy.memmap) and obj.filename:
            # A write could not reach the file, so it must fail rather than be lost.
            contiguous = numpy.asarray(obj, order="F" if obj.flags.f_contiguous else "C")
            stand_in: Any = self._client.put(contiguous)
        elif self._is_large(obj):
            shared = self._client.put(obj)
            stand_in = _PrivateCopy(shared) if self._writable else shared
        elif numpy and kind is numpy.ndarray and self._is_worth_comparing(obj):
            return self._if_repeated(obj)
        else:
            return None
        # An entry goes with its array, whose id the next array may get.
        known[key] = weakref.ref(obj, lambda _: known.pop(key, None)), stand_in
        return stand_in

    def clear(self) -> None:
        self._known.clear()
        self._repeats.clear()

    def _is_worth_comparing(self, array: Any) -> bool:
        plain = array.dtype.kind in "biuf" and array.itemsize <= 8
        return plain and self._max_nbytes is not None and array.nbytes >= MIN_REPEATED_BYTES

    def _if_repeated(self, array: Any) -> Any:
        """A smaller array is `put` when it comes again. Tasks get it as it is now, to change."""
        key, repeats = id(array), self._repeats
        if key not in repeats:
            repeats[key] = weakref.ref(array, lambda _: repeats.pop(key, None)), None, None
            return None
        ref, sent, stand_in = repeats[key]
        if sent is None or not _same_bits(array, sent):
            shared = self._client.put(array)
            sent, stand_in = shared.get(), _PrivateCopy(shared)
            repeats[key] = ref, sent, stand_in
        return stand_in

    def _is_large(self, obj: Any) -> bool:
        size = getattr(obj, "nbytes", None)
        return self._max_nbytes is not None and isinstance(size, int) and size > self._max_nbytes


def _same_bits(one: Any, other: Any) -> bool:
    bits = f"u{one.itemsize}"
    alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return alike and bool((one.view(bits) == other.view(bits)).all())


class _PrivateCopy:
    def __init__(self, shared: ebbtide.Shared) -> None:
        self._shared = shared

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.deepcopy, (self._shared,)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets large arrays apart, wherever they are: in a frame, an estimator or a closure."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._file = io.BytesIO()
        self._apart: list[Any] = []
        self._plain: set[type] = set()  # Met already, and of no interest. Most objects are.
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)  # A `ChainMap` is slow.
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def pack(self, batch: object) -> tuple[bytes, list[Any]]:
        self.dump(batch)
        return self._file.getvalue(), self._apart

    def reducer_override(self, obj: Any) -> Any:
        if (kind := type(obj)) in self._plain:
            return NotImplemented
        if not (issubclass(kind, _SPECIAL_KINDS) or hasattr(kind, "nbytes")):
            self._plain.add(kind)
        stand_in = obj if _is_for_the_client(obj) else self._arrays.stand_in(obj)
        if stand_in is None:
            return super().reducer_override(obj)
        self._apart.append(stand_in)
        return _set_apart, (len(self._apart) - 1,)


_CLIENTS_KINDS = (type, CodeType, type(cache(len)), concurrent.futures.Future, ebbtide.Shared)
_SPECIAL_KINDS = (*_CLIENTS_KINDS, FunctionType, MethodType, BuiltinMethodType)


def _is_for_the_client(obj: Any) -> bool:
    """Whether the client sends it in a way of its own, which a batch must not lose."""
    if type(obj) in (MethodType, BuiltinMethodType):  # `random.random` must not take its state.
        module = sys.modules.get(type(obj.__self__).__module__)
        return getattr(module, getattr(obj, "__name__", ""), None) is obj
    return isinstance(obj, _CLIENTS_KINDS)


def _set_apart(index: int) -> Any:
    """Only a name in a batch's pickle, which `_Unpickler` binds to that batch's own list."""
    raise pickle.UnpicklingError("a batch cannot be loaded without what was set apart from it")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, apart: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._apart = apart

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._apart.__getitem__ if found is _set_apart else found


def run_batch(data: bytes, apart: list[Any]) -> tuple[list[Any], float]:
    batch = _Unpickler(data, apart).load()
    started = time.perf_counter()
    return batch(), time.perf_counter() - started
