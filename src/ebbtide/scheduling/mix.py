"""Packing GPUs: what a node's free cards are worth to the kinds of work that have been arriving.

To one kind, they are worth the GPU that it could fill there, with CPU and memory as limits too,
and the cards that one more of it could go on at all. A lease goes where it takes the least.
"""

from collections import Counter
from collections.abc import Callable

from ebbtide.model.resources import CPU, GPU, MEMORY, UNIT
from ebbtide.model.shape import Shape, has_label
from ebbtide.scheduling.account import Build, State

MAX_KINDS = 128  # The commonest.
RELEARN_AFTER = 1.5  # Times the arrivals that it last learnt from,
HALVE_AT = 16_384  # and past this many, the older ones count half.
MAX_REMEMBERED = 200_000

Labels = tuple[tuple[str, str], ...]
Kind = tuple[int, Labels]  # An amount of GPU, and where it may go.


class Mix:
    def __init__(self, part_with: Callable[[Labels], float]) -> None:
        """`part_with` says what part of all the GPUs is on nodes with these labels."""
        self._part_with = part_with
        self._seen: Counter[tuple[int, Labels, int, int]] = Counter()
        self._count = self._learn_at = 0.0
        self._kinds: dict[Kind, list[tuple[int, int, float]]] = {}
        self._by_build: dict[Build, list[tuple[int, list[tuple[int, int, float]]]]] = {}
        self._worths: dict[State, float] = {}
        self._losses: dict[tuple[State, Shape], tuple[float, int]] = {}

    def note(self, shape: Shape) -> None:
        if gpu := shape.amount(GPU):
            self._seen[gpu, shape.labels, shape.amount(CPU), shape.amount(MEMORY)] += 1
            self._count += 1
            if self._count >= self._learn_at:
                self._learn()

    def _learn(self) -> None:
        common = self._seen.most_common(MAX_KINDS)
        parts = {labels: self._part_with(labels) for labels in {key[1] for key, _ in common}}
        # Work that is tied to few nodes has nowhere else to go, so those matter more to it.
        # Small kinds count for more, since they are the ones that can use what others leave.
        weights = {key: count / key[0] ** 0.5 / (parts[key[1]] or 1.0) for key, count in common}
        total = sum(weights.values())
        self._kinds, self._by_build, self._worths, self._losses = {}, {}, {}, {}
        for (gpu, labels, cpu, memory), weight in weights.items():
            self._kinds.setdefault((gpu, labels), []).append((cpu, memory, weight / total))
        if self._count > HALVE_AT:
            self._seen = Counter({key: n // 2 for key, n in self._seen.items() if n > 1})
            self._count = self._seen.total()
        self._learn_at = RELEARN_AFTER * self._count + 1

    def loss(self, state: State, shape: Shape) -> tuple[float, int]:
        """The least that the shape can take from the node's worth and, if it is for a fraction,
        how much the card to put it on has free."""
        if (found := self._losses.get((state, shape))) is None:
            if len(self._losses) > MAX_REMEMBERED:
                self._worths, self._losses = {}, {}
            gpu, cards = shape.amount(GPU), state.cards
            cpu, memory = state.cpu - shape.amount(CPU), state.memory - shape.amount(MEMORY)
            outcomes = {0: cards[: len(cards) - gpu // UNIT]}
            if gpu % UNIT:
                outcomes = {
                    free: tuple(sorted(filter(None, (*cards[:n], free - gpu, *cards[n + 1 :]))))
                    for n, free in enumerate(cards)
                    if free >= gpu
                }
            before = self._worth(state)
            found = self._losses[state, shape] = min(
                (round(before - self._worth(State(state.build, cpu, memory, left, ())), 6), free)
                for free, left in outcomes.items()
            )
        return found

    def _worth(self, state: State) -> float:
        if (worth := self._worths.get(state)) is not None:
            return worth
        if state.build not in self._by_build:
            labels = dict(state.build.labels)
            self._by_build[state.build] = [
                (gpu, sizes)
                for (gpu, wanted), sizes in self._kinds.items()
                if all(has_label(labels, *label) for label in wanted)
            ]
        worth, whole = 0.0, state.cards.count(UNIT) * UNIT
        for gpu, sizes in self._by_build[state.build]:
            slots, reach = whole // gpu, whole
            if gpu < UNIT:
                slots = sum(free // gpu for free in state.cards)
                reach = sum(free for free in state.cards if free >= gpu)
            for cpu, memory, weight in sizes if slots else ():
                by_cpu = state.cpu // cpu if cpu else slots
                if (count := min(slots, by_cpu, state.memory // memory if memory else slots)) > 0:
                    worth += weight * (count * gpu + reach)
        self._worths[state] = worth = worth / UNIT
        return worth
