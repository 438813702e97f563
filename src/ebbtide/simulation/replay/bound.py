"""The fewest nodes that could hold some work, if it could be split at will.

That is a linear program. Its dual gives each resource a price, such that no type of node is worth
more than one, and the answer is the work's value at the best corner of those prices.
"""

import itertools
from collections.abc import Sequence

from ebbtide.model.nodes import NodeType
from ebbtide.model.resources import CPU, GPU, MEMORY
from ebbtide.model.shape import Shape
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.placement import could_fit

_RESOURCES = CPU, GPU, MEMORY
Row = Sequence[int]


def node_seconds(types: list[NodeType], demands: list[tuple[float, float, Shape]]) -> float:
    """`demands` has a start, a duration and a shape for each piece of work."""
    corners, nodes = _corners(types), [Account.of_type(kind) for kind in types]
    fitting = {shape for _, _, shape in demands if any(could_fit(node, shape) for node in nodes)}
    changes = [
        change
        for start, duration, shape in demands
        if shape in fitting
        for change in ((start, 1, shape), (start + duration, -1, shape))
    ]
    changes.sort(key=lambda change: change[0])
    held, total = [0, 0, 0], 0.0
    for (moment, sign, shape), (following, _, _) in itertools.pairwise(changes):
        held = [n + sign * shape.amount(name) for n, name in zip(held, _RESOURCES, strict=True)]
        total += (following - moment) * max(_dot(held, prices) for prices in corners)
    return total


def _corners(types: list[NodeType]) -> list[list[float]]:
    sizes = [[kind.total.get(name, 0) for name in _RESOURCES] for kind in types]
    limits = [(size, 1) for size in sizes] + [
        ([int(n == k) for k in range(3)], 0) for n in range(3)
    ]
    corners = []
    for tight in itertools.combinations(limits, 3):
        if divisor := _determinant([row for row, _ in tight]):
            prices = [
                _determinant([[*row[:n], value, *row[n + 1 :]] for row, value in tight]) / divisor
                for n in range(3)
            ]
            if min(prices) >= 0 and all(_dot(size, prices) <= 1 + 1e-9 for size in sizes):
                corners.append(prices)
    return corners


def _dot(amounts: Row, prices: list[float]) -> float:
    return sum(amount * price for amount, price in zip(amounts, prices, strict=True))


def _determinant(rows: list[Row]) -> int:
    (a, b, c), (d, e, f), (g, h, i) = rows
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
