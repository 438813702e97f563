"""Amounts of resources. Inside ebbtide they are integers, so that fractions add up exactly."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real

Amounts = dict[str, int]
Needs = tuple[tuple[str, int], ...]

CPU = "cpu"
GPU = "gpu"
MEMORY = "memory"
# Every lease takes one of its node's process slots, so work that asks for no CPU is bounded too.
PROCESSES = "process slots"
PROCESSES_PER_NODE = 4096
# Each GPU is also a resource of its own, so that a fraction sits on one card.
CARD = "gpu #"
MAX_GPUS = 1024

# Divisible by 10,000 and by every number up to 16: 0.0001 and 1/3 of a CPU are both exact.
UNIT = 90_090_000
MAX_AMOUNT = 2**62  # Messages carry 64-bit integers.
_COUNTED_WHOLE = (MEMORY, PROCESSES)


def parse_size(size: object, what: str = MEMORY) -> int:
    """Bytes, from a number or from text such as "4GiB"."""
    if isinstance(size, str):
        import humanfriendly

        try:
            size = humanfriendly.parse_size(size)
        except humanfriendly.InvalidSize:
            raise ValueError(f'{what} must be a size such as "4GiB", not {size!r}') from None
    return math.ceil(checked_number(size, what))


def checked_number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not 0 <= float(value) < MAX_AMOUNT:
        raise ValueError(f"{what} must be a finite number from 0 to 2**62, not {value!r}")
    return float(value)


def checked_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return value


def checked_text(text: str) -> str:
    """Raises for a lone surrogate, which no message could carry."""
    return text.encode().decode()


def checked_count(value: object, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    count: int = value.__index__()
    if not least <= count < 2**31:
        raise ValueError(f"{what} must be between {least} and {2**31 - 1}, not {count}")
    return count


def to_units(name: str, value: object) -> int:
    if name == MEMORY:
        return parse_size(value)
    number = checked_number(value, name)
    if number * UNIT >= MAX_AMOUNT:
        raise ValueError(f"{name} must be below {MAX_AMOUNT // UNIT:,}, not {value!r}")
    # Rounding first removes the float's own error; anything above zero still counts.
    return max(math.ceil(round(number * UNIT, 3)), int(number > 0))


def amounts_of(cpu: object, gpu: object, memory: object, custom: object) -> Amounts:
    """Check the resource arguments that users pass, and convert them. Zeros are left out."""
    if custom is None:
        custom = {}
    if not isinstance(custom, Mapping):
        raise TypeError(f'resources must be a mapping such as {{"licence": 1}}, not {custom!r}')
    for name in custom:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a resource's name must be a string, not {name!r}")
        if checked_text(name).lower() in (CPU, GPU, MEMORY, PROCESSES) or name.startswith(CARD):
            raise ValueError(f"{name!r} is built in: pass {name.lower()}= instead of resources=")
    given = {CPU: cpu, GPU: gpu, MEMORY: memory, **custom}
    units = {name: to_units(name, value) for name, value in given.items() if value is not None}
    return {name: amount for name, amount in units.items() if amount}


def needs_of(cpu: object, gpu: object, memory: object, custom: object) -> Needs:
    amounts = amounts_of(cpu, gpu, memory, custom)
    if amounts.get(GPU, 0) > UNIT and amounts[GPU] % UNIT:
        raise ValueError(f"gpu must be a fraction of one card or a whole number, not {gpu!r}")
    return tuple(sorted(amounts.items()))


def offer_of(cpu: object, gpu: object, memory: object, custom: object) -> Amounts:
    """All that a node with these resources has to hand out."""
    amounts = amounts_of(cpu, gpu, memory, custom)
    gpus = amounts.get(GPU, 0)
    if gpus > MAX_GPUS * UNIT:
        raise ValueError(f"a node has at most {MAX_GPUS} GPUs, not {gpu!r}")
    cards = {f"{CARD}{n // UNIT}": min(UNIT, gpus - n) for n in range(0, gpus, UNIT)}
    return amounts | cards | {PROCESSES: PROCESSES_PER_NODE}


def pick_cards(room: Amounts, amount: int) -> Needs | None:
    """Whole cards or, for a fraction, the fullest card that still holds it."""
    each, count = min(amount, UNIT), max(1, amount // UNIT)
    fitting = [name for name, free in room.items() if free >= each and name.startswith(CARD)]
    fitting.sort(key=room.__getitem__)
    return tuple((name, each) for name in fitting[:count]) if len(fitting) >= count else None


def checked_labels(labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or not all(
        isinstance(text, str) for pair in labels.items() for text in pair
    ):
        raise TypeError(f"labels must map strings to strings, not {labels!r}")
    return {checked_text(key): checked_text(value) for key, value in labels.items()}


def _is_public(name: str) -> bool:
    return name != PROCESSES and not name.startswith(CARD)


def to_public(amounts: Mapping[str, int]) -> dict[str, float]:
    return {
        name: float(amount) if name == MEMORY else amount / UNIT
        for name, amount in amounts.items()
        if _is_public(name)
    }


def format_size(size: float) -> str:
    import humanfriendly

    return humanfriendly.format_size(int(size), binary=True)


def describe_amount(name: str, amount: int) -> str:
    if name == MEMORY:
        return f"{format_size(amount)} of memory"
    number = amount if name in _COUNTED_WHOLE else amount / UNIT
    return f"{number:g} {name.upper() if name in (CPU, GPU) else name}"


def describe(needs: Iterable[tuple[str, int]]) -> str:
    parts = [describe_amount(name, amount) for name, amount in needs if _is_public(name)]
    return ", ".join(parts) or "a place, with no CPU"


def add(amounts: Amounts, needs: Needs, times: int = 1) -> None:
    for name, amount in needs:
        amounts[name] = amounts.get(name, 0) + amount * times
