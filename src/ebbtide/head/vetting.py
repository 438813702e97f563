"""Checks on what peers send, made before anything is changed or stored.

Our own clients and nodes never fail them. They keep a faulty peer from stopping the head, or from
leaving a record that would stop every later one.
"""

import math
import re

from ebbtide.model import messages as m
from ebbtide.model.machine import ProtocolError
from ebbtide.model.nodes import NodeType, check_limits, check_type_name
from ebbtide.model.options import MAX_BUNDLES, MAX_CONCURRENCY
from ebbtide.model.resources import CARD, GPU, MAX_AMOUNT, PROCESSES, UNIT, Needs
from ebbtide.model.shape import Kind, Shape
from ebbtide.scheduling.ledger import Ledger


def vet(message: m.Message, ledger: Ledger) -> None:
    sound = True
    if isinstance(message, m.Demand):
        sound = all(map(_want, message.wants))
    elif isinstance(message, m.CreateActor):
        concurrent = 1 <= message.traits.concurrency <= MAX_CONCURRENCY
        sound = _shape(message.shape, "actor") and concurrent and _seconds(message.fit_timeout_s)
    elif isinstance(message, m.CreateGroup | m.ResizeGroup):
        sound = 0 < len(message.bundles) <= MAX_BUNDLES
        sound &= all(_shape(bundle, "bundle") for bundle in message.bundles)
        sound &= _seconds(getattr(message, "fit_timeout_s", None))
    elif isinstance(message, m.SubmitJob):
        vet(runner := message.runner, ledger)
        sound = all(count > 0 for count in message.nodes.values()) and runner.traits.name is None
    elif isinstance(message, m.CreateCluster | m.UpdateCluster):
        sound = _seconds(message.reclaim_s) and _seconds(getattr(message, "deadline_s", None))
    elif isinstance(message, m.JobOutput | m.ReadLog):
        sound = message.offset >= 0
    elif isinstance(message, m.DrainNode):
        sound = _seconds(message.deadline_s)
    elif isinstance(message, m.Hello):
        sound = all(part.isalnum() for part in message.client.split("/")[1:])
        sound &= re.fullmatch("[A-Za-z0-9_/-]{0,45}", message.cluster or "") is not None
    elif isinstance(message, m.Join):
        sound = _join(message, ledger)
    elif isinstance(message, m.Offer):
        sound = _type(message.type)
    if not sound:
        raise ProtocolError(f"a malformed {type(message).__name__}")


def _seconds(value: float | None) -> bool:
    return value is None or 0 <= value < math.inf


def _amounts(needs: Needs) -> bool:
    return len(dict(needs)) == len(needs) and all(0 < amount < MAX_AMOUNT for _, amount in needs)


def _shape(shape: Shape, kind: Kind) -> bool:
    gpu, is_bundle = shape.amount(GPU), kind == "bundle"
    return (
        shape.kind == kind
        and bool(shape.needs)
        and _seconds(shape.timeout)
        and _amounts(shape.needs)
        and shape.amount(PROCESSES) == (not is_bundle)
        and (gpu < UNIT or not gpu % UNIT)
        and not any(name.startswith(CARD) for name, _ in shape.needs)
        and not (is_bundle and (shape.group is not None or shape.bundle is not None))
    )


def _want(want: m.Want) -> bool:
    timed = _seconds(want.age_s) and _seconds(want.duration_s)
    return _shape(want.shape, "task") and want.count > 0 and timed


def _type(kind: NodeType) -> bool:
    try:
        check_type_name(kind.name)
        check_limits(kind.min_nodes, kind.max_nodes)
    except ValueError:
        return False
    numbers = kind.idle_timeout, kind.boot_timeout, kind.cost, kind.lifetime_s, kind.spare_nodes
    offered = _amounts(tuple(kind.total.items())) and PROCESSES in kind.total
    return offered and all(map(_seconds, numbers))


def _join(join: m.Join, ledger: Ledger) -> bool:
    node = join.node
    if not _type(NodeType(node.type, node.total)) or not _seconds(join.time_left_s):
        return False
    bundles: set[int | None] = {None}
    for held in sorted(join.holdings.leases if join.holdings else (), key=lambda held: held.lease):
        known = ledger.leases.get(held.lease)
        if held.within not in bundles or not _amounts(held.shape.needs + held.cards):
            return False
        if known and (known.node, known.shape.kind, known.within) != (
            node.id,
            held.shape.kind,
            held.within,
        ):
            return False
        if held.shape.kind == "bundle":
            bundles.add(held.lease)
    return True
