"""Text for a config that is the same in every process, so a folder can know its own run."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ebbtide import Shared

LONGEST_TEXT = 200  # The rest becomes a digest.


def fingerprints(values: Iterable[Any]) -> list[str]:
    """`repr` will not do: it has addresses and hash order, and leaves out most of an array."""
    return list(map(_Describer().of, values))


class _Describer:
    def __init__(self) -> None:
        # Configs share large values, and may have cycles. Keeping a value keeps its id its own.
        self._seen: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> str:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "..."
            if len(text := self._describe(value)) > LONGEST_TEXT:
                text = f"{text[:LONGEST_TEXT]}... {_digest(text.encode(errors='replace'))}"
            self._seen[id(value)] = value, text
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> str:
        kind: Any = type(value)
        if isinstance(value, Shared):
            return _Describer().of(value.get())  # Apart, so that this copy is not kept.
        if isinstance(value, Mapping):
            return f"{{{', '.join(sorted(f'{self.of(k)}: {self.of(value[k])}' for k in value))}}}"
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(self.of, value)))}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.of, value))}]"
        if kind.__module__ == "numpy" and hasattr(kind, "tobytes") and not value.dtype.hasobject:
            return f"{value!r} {_digest(value.tobytes())}"
        if kind.__repr__ is object.__repr__ and hasattr(value, "__dict__"):
            return f"{kind.__name__}({self.of(vars(value))})"
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
