"""A whole simulated cluster, and what must be true of it once it has come to rest."""

import itertools
from typing import Any

from ebbtide.head.machine import HeadMachine
from ebbtide.head.settings import HeadSettings
from ebbtide.model import resources
from ebbtide.model.nodes import NodeInfo, NodeState, NodeType
from ebbtide.simulation.client import SimClient
from ebbtide.simulation.network import Network, Process
from ebbtide.simulation.node import SimNode
from ebbtide.simulation.provider import Conduct, SimManager
from ebbtide.simulation.work import Item


def node_type(
    name: str = "sim", cpu: float = 1, gpu: float = 0, custom: object = None, **limits: Any
) -> NodeType:
    total = resources.amounts_of(cpu, gpu, "16GiB", custom)
    return NodeType(name, total | {resources.PROCESSES: resources.PROCESSES_PER_NODE}, **limits)


class SimHead(Process[HeadMachine]):
    def check(self) -> None:
        self.machine.scheduler.check()
        for account in self.machine.scheduler.ledger.accounts.values():
            state = self.machine.fleet.members[account.id].state
            assert state is (NodeState.READY if account.open else NodeState.DRAINING), account.id


class World:
    def __init__(
        self, seed: int = 0, latency_s: float = 0.0002, settings: HeadSettings | None = None
    ) -> None:
        self.network = Network(seed, latency_s)
        self.head = SimHead(self.network, "head", HeadMachine("c", settings or HeadSettings(), 0.0))
        self.managers: dict[str, SimManager] = {}
        self.nodes: dict[str, SimNode] = {}  # Those that are alive.
        self.clients: list[SimClient] = []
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

    def client(self) -> SimClient:
        self.clients.append(SimClient(self, f"client-{next(self._numbers)}"))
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
        for member in head.fleet.members.values():
            if member.state is not NodeState.READY or (member.pool and member.id not in self.nodes):
                found.append(f"{member.id} is {member.state}")
        for name, manager in self.managers.items():
            if len(manager.instances) != head.fleet.pools[name].minimum:
                found.append(f"the provider of {name} holds {list(manager.instances)}")
        for node in self.nodes.values():
            found += [f"{node.name} holds {lease}" for lease in node.machine.ledger.leases]
            found += [f"{node.name} keeps {worker}" for worker in node.workers]
            dead = node.machine.owners.keys() - {c.name for c in self.clients if c.alive}
            found += [f"{node.name} remembers {owner}" for owner in dead]
        return found
