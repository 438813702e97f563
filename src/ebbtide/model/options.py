"""The options of a call, checked where the user passes them."""

from collections.abc import Mapping
from typing import Any, TypedDict, get_args

from msgspec import Struct

from ebbtide.model import resources
from ebbtide.model.resources import checked_count, checked_number
from ebbtide.model.shape import Placement, Shape

DEFAULT_RETRIES = 3
DEFAULT_MAX_PAYLOAD = 8 * 1024**3


class Options(TypedDict, total=False):
    cpu: float
    gpu: float
    memory: int | str
    resources: Mapping[str, float]
    labels: Mapping[str, str]
    node: str | None
    placement: Placement
    priority: int
    retries: int
    timeout: float | None
    fit_timeout: float | None


class Terms(Struct, frozen=True, cache_hash=True):
    """Checked options: the shape, which the head sees, and what only the client enforces."""

    shape: Shape
    retries: int = DEFAULT_RETRIES
    timeout: float | None = None
    fit_timeout: float | None = None


def terms_of(options: Mapping[str, Any]) -> Terms:
    _refuse_unknown(options)
    given = {name: value for name, value in options.items() if value is not None}
    timeout, fit_timeout = (
        checked_number(given[name], name) if name in given else None
        for name in ("timeout", "fit_timeout")
    )
    if timeout == 0:
        raise ValueError("timeout must be above zero; pass None for no limit")
    retries = checked_count(given.get("retries", DEFAULT_RETRIES), "retries")
    return Terms(_shape_of(given), retries, timeout, fit_timeout)


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    known = list(Options.__annotations__)
    for name in options:
        if name not in known:
            import difflib

            close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise TypeError(f"unknown option {name!r}: {hint}")


def _shape_of(given: Mapping[str, Any]) -> Shape:
    amounts = resources.amounts_of(
        given.get("cpu", 1), given.get("gpu"), given.get("memory"), given.get("resources")
    )
    placement = given.get("placement", "pack")
    if placement not in get_args(Placement):
        raise ValueError(f"placement must be one of {get_args(Placement)}, not {placement!r}")
    node = given.get("node")
    if not isinstance(node, str | None):
        raise TypeError(f"node must be a node's id, not {node!r}")
    return Shape(
        needs=(*sorted(amounts.items()), (resources.PROCESSES, 1)),
        labels=tuple(sorted(resources.checked_labels(given.get("labels")).items())),
        node=node,
        placement=placement,
        priority=checked_count(given.get("priority", 0), "priority", least=-(2**31)),
    )
