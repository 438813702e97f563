"""Finding what users name: a class that ships with ebbtide, or one that another package adds."""

import pkgutil
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of an error about a name that is not known."""
    import difflib

    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known) or 'none'}"


def find(name: str, what: str, group: str, built_in: Mapping[str, str], base: type[T]) -> type[T]:
    known = dict(built_in)
    if name not in known:
        from importlib.metadata import entry_points

        known |= {entry.name: entry.value for entry in entry_points(group=group)}
    if name not in known:
        raise ValueError(f"unknown {what} {name!r}: {nearest(name, known)}")
    try:
        found = pkgutil.resolve_name(known[name])
    except (ImportError, AttributeError) as error:
        advice = f"; install ebbtide's {name} extra" * (name in built_in)
        raise ValueError(f"the {what} {name!r} cannot be loaded: {error}{advice}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"the {what} {name!r} is {known[name]}, which is no {base.__name__}")
    return found
