"""The options of calls, actors and groups, checked where the user passes them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol, TypedDict, get_args

from msgspec import Struct, structs

from ebbtide.model import resources
from ebbtide.model.resources import CPU, GPU, MEMORY, checked_count, checked_flag, checked_number
from ebbtide.model.shape import ANY_OF, Kind, Placement, Shape, rounded_timeout

DEFAULT_RETRIES = 3
DEFAULT_MAX_PAYLOAD = 8 * 1024**3
MAX_BUNDLES = 4096
MAX_CONCURRENCY = 1024
MAX_NAME_LENGTH = 256


class GroupLike(Protocol):
    id: str

    @property
    def bundles(self) -> list[dict[str, float]]: ...


class Options(TypedDict, total=False):
    cpu: float
    gpu: float
    memory: int | str
    resources: Mapping[str, float]
    labels: Mapping[str, str | Collection[str]]
    node: str | None
    placement: Placement
    priority: int
    preemptible: bool
    fit_timeout: float | None
    warn: bool
    group: GroupLike | None
    bundle: int | None
    confine: bool
    retries: int
    timeout: float | None
    name: str | None
    detached: bool
    restarts: int
    movable: bool
    leaves_on_drain: bool
    concurrency: int


_NOT_FOR: dict[Kind, tuple[str, ...]] = {
    "task": ("name", "detached", "restarts", "movable", "leaves_on_drain", "concurrency"),
    "actor": ("retries", "timeout"),
    "bundle": ("group", "name", "preemptible"),
}


class Terms(Struct, frozen=True, cache_hash=True):
    """Checked options: the shape, which the scheduler sees, and all the rest."""

    shape: Shape
    retries: int = DEFAULT_RETRIES
    timeout: float | None = None
    fit_timeout: float | None = None
    actor: str | None = None  # Set for the calls to an actor.


class Traits(Struct, frozen=True):
    """The options that only an actor has."""

    name: str | None = None
    detached: bool = False
    restarts: int = 0
    movable: bool = False
    concurrency: int = 1
    leaves_on_drain: bool = False  # It watches `context().draining`, and is then ended.


def terms_of(options: Mapping[str, Any], kind: Kind = "task") -> Terms:
    _refuse_unknown(options)
    given = {name: value for name, value in options.items() if value is not None}
    timeout, fit_timeout = (
        checked_number(given[name], name) if name in given else None
        for name in ("timeout", "fit_timeout")
    )
    if timeout == 0:
        raise ValueError("timeout must be above zero; pass None for no limit")
    retries = checked_count(given.get("retries", DEFAULT_RETRIES), "retries")
    return Terms(_shape_of(given, kind, timeout, retries), retries, timeout, fit_timeout)


def traits_of(options: Mapping[str, Any]) -> Traits:
    given = {k: v for k, v in options.items() if k in Traits.__struct_fields__ and v is not None}
    traits = Traits(**given)
    if traits.name is not None and not (
        isinstance(traits.name, str) and 0 < len(traits.name) <= MAX_NAME_LENGTH
    ):
        raise TypeError(
            f"name must be text of 1 to {MAX_NAME_LENGTH} characters, not {traits.name!r}"
        )
    for flag in ("detached", "movable", "leaves_on_drain"):
        checked_flag(getattr(traits, flag), flag)
    concurrency = checked_count(traits.concurrency, "concurrency", least=1)
    if concurrency > MAX_CONCURRENCY:
        raise ValueError(f"concurrency must be at most {MAX_CONCURRENCY}, not {concurrency}")
    restarts = checked_count(traits.restarts, "restarts")
    name = traits.name and resources.checked_text(traits.name)
    return structs.replace(traits, name=name, restarts=restarts, concurrency=concurrency)


def misplaced(options: Mapping[str, Any], kind: Kind) -> str | None:
    """An error's text, if an option is set that would have no effect on this kind of work."""
    for name in _NOT_FOR[kind]:
        if options.get(name):
            return f"the {name} option does not apply to {'group' if kind == 'bundle' else kind}s"
    return None


def bundles_of(bundles: object, options: Mapping[str, Any]) -> list[Shape]:
    if isinstance(bundles, Mapping | str) or not isinstance(bundles, Iterable):
        raise TypeError(f'bundles must be a list such as [{{"cpu": 1}}], not {bundles!r}')
    common, shapes = terms_of(options).shape, []
    for bundle in bundles:
        if not isinstance(bundle, Mapping):
            raise TypeError(f'a bundle is a mapping such as {{"cpu": 1}}, not {bundle!r}')
        custom = {name: n for name, n in bundle.items() if name not in (CPU, GPU, MEMORY)}
        needs = resources.needs_of(bundle.get(CPU), bundle.get(GPU), bundle.get(MEMORY), custom)
        if not needs:
            raise ValueError(f"a bundle must ask for something, not {bundle!r}")
        shapes.append(
            Shape(
                needs,
                common.labels,
                common.node,
                "pack",
                common.priority,
                0,
                "bundle",
                warn=common.warn,
            )
        )
        if len(shapes) > MAX_BUNDLES:
            raise ValueError(f"a group has at most {MAX_BUNDLES:,} bundles")
    if not shapes:
        raise ValueError("a group needs at least one bundle")
    return shapes


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    known = Options.__annotations__
    for name in options:
        if name not in known:
            from ebbtide.model.plugins import nearest

            raise TypeError(f"unknown option {name!r}: {nearest(name, known)}")


def _labels_of(labels: object) -> tuple[tuple[str, str], ...]:
    if isinstance(labels, Mapping):
        several = {key: v for key, v in labels.items() if isinstance(v, list | tuple | set) and v}
        labels = {**labels, **{key: ANY_OF.join(sorted(set(v))) for key, v in several.items()}}
    return tuple(sorted(resources.checked_labels(labels).items()))


def _shape_of(given: Mapping[str, Any], kind: Kind, timeout: float | None, retries: int) -> Shape:
    cpu = given.get("cpu", 0 if kind == "actor" else 1)
    needs = resources.needs_of(cpu, given.get("gpu"), given.get("memory"), given.get("resources"))
    placement = given.get("placement", "pack")
    if placement not in get_args(Placement):
        raise ValueError(f"placement must be one of {get_args(Placement)}, not {placement!r}")
    node = given.get("node")
    if not isinstance(node, str | None):
        raise TypeError(f"node must be a node's id, not {node!r}")
    group, bundle = given.get("group"), given.get("bundle")
    if group is not None and not hasattr(type(group), "bundles"):
        raise TypeError(f"group must be what client.group() returned, not {group!r}")
    if bundle is not None:
        bundle = checked_count(bundle, "bundle")
        if group is None:
            raise ValueError("the bundle option needs the group option")
        if bundle >= len(group.bundles):
            raise ValueError(f"the group has bundles 0 to {len(group.bundles) - 1}, not {bundle}")
    return Shape(
        needs=(*needs, (resources.PROCESSES, 1)),
        labels=_labels_of(given.get("labels")),
        node=node and resources.checked_text(node),
        placement=placement,
        priority=checked_count(given.get("priority", 0), "priority", least=-(2**31)),
        kind=kind,
        group=None if group is None else group.id,
        bundle=bundle,
        timeout=rounded_timeout(timeout),
        once=not retries,
        movable=given.get("movable") is True,
        warn=checked_flag(given.get("warn", True), "warn"),
        preemptible=checked_flag(given.get("preemptible", False), "preemptible"),
        confine=checked_flag(given.get("confine", False), "confine") and group is not None,
    )
