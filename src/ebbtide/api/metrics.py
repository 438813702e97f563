"""The head's figures as Prometheus metrics. No label names a node, user, actor or job."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebbtide.head.machine import HeadMachine
from ebbtide.model.nodes import NodeState
from ebbtide.model.overview import Tally
from ebbtide.model.resources import CPU, GPU, MEMORY
from ebbtide.model.shape import is_job

# Of type and virtual cluster. Further pairs are added up under OTHER, which neither can be named.
MAX_PAIRS = 200
OTHER = "(other)"
MAX_MANAGERS = 200  # Further ones are left out.
_UNITS = {CPU: "cpus", GPU: "gpus", MEMORY: "memory_bytes"}


def leading(leads: bool) -> Metric:
    return _gauge("head_leading", "1 on the head that leads, 0 on a standby.", leads)


def read(head: HeadMachine, now: float) -> list[Metric]:
    """Call it on the head's loop. What it returns shares nothing with the head."""
    head.meter.refresh(now)
    return [*of_nodes(head.meter.tallies), *_of_work(head), *_of_managers(head), *_totals(head)]


def of_nodes(tallies: list[Tally]) -> Iterator[Metric]:
    pairs: set[tuple[str, str]] = set()
    sums: dict[str, dict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))
    for tally in tallies:
        pair = tally.type, _lasting(tally.virtual_cluster)
        if len(pairs) < MAX_PAIRS:
            pairs.add(pair)
        labels = (*(pair if pair in pairs else (OTHER, OTHER)), tally.state.value)
        sums["nodes"][labels] += tally.nodes
        sums["idle_nodes"][labels] += tally.idle
        for resource, amount in tally.total.items():
            sums[_UNITS[resource]][labels] += amount
            sums[f"used_{_UNITS[resource]}"][labels] += tally.used.get(resource, 0)
    texts = {"nodes": "Nodes, from launch to stop.", "idle_nodes": "Ready nodes with no lease."}
    for unit in _UNITS.values():
        texts |= {unit: "What nodes offer.", f"used_{unit}": "What leases hold."}
    for name, text in texts.items():
        family = GaugeMetricFamily(
            f"ebbtide_{name}", text, labels=("type", "virtual_cluster", "state")
        )
        for key, value in sums[name].items():
            family.add_metric(key, value)
        yield family


def _lasting(cluster: str | None) -> str:
    """Jobs come and go, so a job's own cluster counts under the one that it was cut from."""
    outer = (cluster or "").partition("/")[0]
    return outer if outer and not is_job(outer) else "default"


def _of_work(head: HeadMachine) -> Iterator[Metric]:
    scheduler, wanted = head.scheduler, head.meter.latest.wanted
    for resource, unit in _UNITS.items():
        yield _gauge(
            f"wanted_{unit}", "What work that waits for room asks for.", wanted.get(resource, 0)
        )
    yield _gauge("waiting_requests", "Requests that wait for room.", len(scheduler.waiting))
    yield _gauge("infeasible_requests", "Requests that nothing can fit.", len(scheduler.infeasible))
    yield _gauge("leases", "Leases of tasks, actors and bundles.", len(scheduler.ledger.leases))
    yield _gauge("clients", "Clients, commands and dashboards connected.", len(head.owners))
    yield _gauge("actors", "Actors, with one for each job that has started.", len(head.actors.all))
    yield _gauge("groups", "Placement groups, placed or not.", len(head.groups.all))
    yield _gauge("unfinished_jobs", "Jobs that wait or run.", len(head.jobs.unfinished))
    yield _gauge("head_epoch", "Rises each time that a head takes over.", head.membership.epoch)


def _of_managers(head: HeadMachine) -> Iterator[Metric]:
    def family(name: str, text: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"ebbtide_manager_{name}", text, labels=("type",))

    connected = family("connected", "1 while the head hears from it.")
    failing = family("failing", "1 if its last launch, or its last listing, failed.")
    minimum = family("min_nodes", "The fewest nodes that it may run.")
    maximum = family("max_nodes", "The most nodes that it may run.")
    for name, pool in itertools.islice(head.fleet.pools.items(), MAX_MANAGERS):
        connected.add_metric([name], pool.reachable)
        failing.add_metric([name], bool(pool.error or pool.listing_error))
        minimum.add_metric([name], pool.minimum)
        maximum.add_metric([name], pool.maximum)
    yield from (connected, failing, minimum, maximum)


def _totals(head: HeadMachine) -> Iterator[Metric]:
    spent = head.meter.spending
    for name, text, value in (
        ("node_seconds", "Time that nodes have run.", spent.node_seconds),
        ("idle_node_seconds", "The part of that which no lease held.", spent.idle_node_seconds),
        ("cost", "What nodes have cost, by their types' prices.", spent.cost),
        ("idle_cost", "The part of that which no lease held.", spent.idle_cost),
    ):
        yield CounterMetricFamily(f"ebbtide_{name}", text, value)
    moves = CounterMetricFamily(
        "ebbtide_node_transitions", "Nodes that have entered each state.", labels=("state",)
    )
    for state in NodeState:
        moves.add_metric([state.value], head.fleet.transitions[state])
    yield moves


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"ebbtide_{name}", text, value)
