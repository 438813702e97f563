"""A whole simulated cluster, and what must be true of it once it has come to rest."""

import itertools
from typing import Any

from ebbtide.head.machine import HeadMachine
from ebbtide.head.membership import Probe
from ebbtide.head.settings import HeadSettings
from ebbtide.model import resources
from ebbtide.model.machine import Command
from ebbtide.model.nodes import NodeInfo, NodeState, NodeType
from ebbtide.simulation.client import SimClient, SimGroup
from ebbtide.simulation.network import Network, Process
from ebbtide.simulation.node import SimNode
from ebbtide.simulation.provider import Conduct, SimManager
from ebbtide.simulation.work import Item, SimActor
from ebbtide.simulation.worker import SimWorker


def node_type(
    name: str = "sim", cpu: float = 1, gpu: float = 0, custom: object = None, **limits: Any
) -> NodeType:
    return NodeType(name, resources.offer_of(cpu, gpu, "16GiB", custom), **limits)


class SimHead(Process[HeadMachine]):
    def perform(self, command: Command) -> None:
        if not isinstance(command, Probe):
            super().perform(command)
        elif not self.network.listeners[command.address].alive:
            self.later(self.network.delay(), self.machine.found_dead, command.node)

    def check(self) -> None:
        machine, ledger = self.machine, self.machine.scheduler.ledger
        machine.scheduler.check()
        for node, account in ledger.accounts.items():
            state = machine.fleet.members[node].state
            assert state is (NodeState.READY if account.open else NodeState.DRAINING), node
        assert {*machine.actors.by_lease, *machine.groups.by_lease} <= ledger.leases.keys()
        for group in machine.groups.all.values():
            nodes = [lease.node for lease in group.bundles.values()]
            if group.strategy.startswith("strict"):
                expected = len(nodes) if group.strategy == "strict_spread" else min(1, len(nodes))
                assert len(set(nodes)) == expected, f"{group.id} is not {group.strategy}: {nodes}"
            assert len(group.pending) in (0, len(group.asked)), f"{group.id} holds half of a gang"


class World:
    def __init__(
        self, seed: int = 0, latency_s: float = 0.0002, settings: HeadSettings | None = None
    ) -> None:
        self.network = Network(seed, latency_s)
        self.head = SimHead(self.network, "head", HeadMachine("c", settings or HeadSettings(), 0.0))
        self.managers: dict[str, SimManager] = {}
        self.nodes: dict[str, SimNode] = {}  # Those that are alive.
        self.clients: list[SimClient] = []
        self.actors: dict[str, SimActor] = {}
        self.groups: list[SimGroup] = []
        self.payloads: list[list[Item]] = []
        self.run = self.network.run
        self._numbers = itertools.count(1)

    @property
    def now(self) -> float:
        return self.network.now

    def manage(self, kind: NodeType, conduct: Conduct | None = None) -> SimManager:
        """Add a manager, and wait until the head knows of it."""
        manager = self.managers[kind.name] = SimManager(self, kind, conduct or Conduct())
        self.run(60, until=lambda: kind.name in self.head.machine.fleet.pools)
        return manager

    def client(self, inside: SimWorker | None = None) -> SimClient:
        name = f"client-{next(self._numbers)}"
        self.clients.append(SimClient(self, f"{inside.root}/{name}" if inside else name, inside))
        return self.clients[-1]

    def start_node(self, kind: NodeType, node: str | None = None) -> SimNode:
        """Start the node of a launch or, with no id, one by hand."""
        name = node or f"by-hand-{next(self._numbers)}"
        info = NodeInfo(node, kind.name, kind.total, kind.labels, name, 0)
        self.nodes[name] = SimNode(self, name, info, node and kind.name)
        return self.nodes[name]

    def node_ended(self, node: SimNode) -> None:
        del self.nodes[node.name]
        for manager in self.managers.values():
            if instance := manager.instances.get(node.name):
                instance.ending = "it exited"

    def unsettled(self) -> list[Item]:
        return [i for c in self.clients if c.alive for i in c.items if i.outcome is None]

    def leftovers(self) -> list[str]:
        """What is still held or under way. Empty once the cluster is at rest."""
        head = self.head.machine
        found = [f"lease {lease}" for lease in head.scheduler.ledger.leases.values()]
        found += [f"demand {key}" for key in head.scheduler.requests]
        found += [*head.actors.all, *head.groups.all, *head.actors.holds.fixed]
        for member in head.fleet.members.values():
            if member.state is not NodeState.READY or (member.pool and member.id not in self.nodes):
                found.append(f"{member.id} is {member.state}")
        for name, manager in self.managers.items():
            if len(manager.instances) != head.fleet.pools[name].minimum:
                found.append(f"the provider of {name} holds {list(manager.instances)}")
        for node in self.nodes.values():
            found += [f"{node.name} holds {lease}" for lease in node.machine.ledger.leases]
            found += [f"{node.name} keeps {worker}" for worker in node.workers]
            found += [f"{node.name} has a loan" for _ in node.machine.loans.by_worker]
            dead = node.machine.owners.keys() - {c.name for c in self.clients if c.alive}
            found += [f"{node.name} remembers {owner}" for owner in dead]
        return found
