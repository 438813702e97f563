"""Carrying an exception to the caller as itself, even if it does not survive pickling."""

import contextlib
import linecache
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from ebbtide.model.errors import RemoteError
from ebbtide.wire.packing import unpack

# A frame whose source the worker could not read: a notebook's cell, or a file on another machine.
_BARE_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker, which shows where it was raised."""


class Failure(NamedTuple):
    summary: str
    traceback: str
    packed: bytes | None

    def rebuild(self) -> BaseException:
        error = None
        with contextlib.suppress(Exception):
            error = unpack(self.packed)
        if not isinstance(error, BaseException):
            error = RemoteError(self.summary)
        error.__cause__ = RemoteTraceback("\n" + _BARE_FRAME.sub(_with_source, self.traceback))
        return error


def _with_source(frame: re.Match[str]) -> str:
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]


def capture(error: BaseException, where: str, pack: Callable[[Any], bytes]) -> Failure:
    frames = error.__traceback__
    lines = traceback.format_exception(type(error), error, frames and frames.tb_next)
    summary = "".join(traceback.format_exception_only(error)).strip()
    text = f"On {where}:\n{''.join(lines).rstrip()}"
    fallback = None
    for form in (error, _Stripped(error, pack)):
        with contextlib.suppress(Exception):
            packed = pack(form)
            twin = unpack(packed)
            if type(twin) is type(error):
                fallback = fallback or packed
                if str(twin) == str(error):
                    return Failure(summary, text, packed)
    return Failure(summary, text, fallback)


class _Stripped:
    """Pickles as the exception, bypassing its constructor and what cannot be pickled."""

    def __init__(self, error: BaseException, pack: Callable[[Any], bytes]) -> None:
        self._error = error
        self._pack = pack

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        state = {name: self._portable(value) for name, value in vars(error).items()}
        if isinstance(error, BaseExceptionGroup):
            members = [_Stripped(member, self._pack) for member in error.exceptions]
            return type(error), (error.message, members), state
        if isinstance(error, OSError) and error.errno is not None:
            state |= {"errno": error.errno, "strerror": error.strerror}
        return _assemble, (type(error), tuple(map(self._portable, error.args)), state)

    def _portable(self, value: Any) -> Any:
        try:
            unpack(self._pack(value))
        except Exception:
            return _StandIn(repr(value))
        return value


class _StandIn(str):
    __repr__ = str.__str__


def _assemble(cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = next(base for base in cls.__mro__ if base.__module__ == "builtins").__new__(cls)  # type: ignore[call-overload]
    error.args = args
    for name, value in state.items():
        object.__setattr__(error, name, value)
    return error
