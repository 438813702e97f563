"""A whole simulated cluster, and what must be true of it once it has come to rest."""

import itertools
from typing import Any

from msgspec import msgpack

from ebbtide.head import records
from ebbtide.head.liveness import Probe
from ebbtide.head.machine import HeadMachine
from ebbtide.head.settings import HeadSettings
from ebbtide.model import resources
from ebbtide.model.credentials import Token, user_of
from ebbtide.model.machine import Command
from ebbtide.model.messages import CreateToken
from ebbtide.model.nodes import NodeInfo, NodeState, NodeType
from ebbtide.model.provision import Sighting, Stage
from ebbtide.scaling.policy import Policy
from ebbtide.simulation.client import SimClient, SimGroup
from ebbtide.simulation.network import Network, Process
from ebbtide.simulation.node import SimNode
from ebbtide.simulation.provider import Conduct, Service, SimManager
from ebbtide.simulation.work import Item, SimActor
from ebbtide.simulation.worker import SimWorker


def node_type(
    name: str = "sim", cpu: float = 1, gpu: float = 0, custom: object = None, **limits: Any
) -> NodeType:
    return NodeType(name, resources.offer_of(cpu, gpu, "16GiB", custom), **limits)


def _load(store: dict[tuple[str, str], bytes]) -> records.State:
    state = records.State()
    for (kind, name), body in store.items():
        getattr(state, kind)[name] = msgpack.decode(body, type=records.KINDS[kind])
    return state


class SimHead(Process[HeadMachine]):
    def __init__(self, world: "World", epoch: int) -> None:
        state = _load(world.store)
        super().__init__(
            world.network,
            "head",
            HeadMachine(state, epoch, world.settings, "", world.now, world.policy),
        )
        self.world = world
        self.commands_to_live: int | None = None  # It crashes partway through a pass,
        self.dies_committing = False  # or just before its next commit.

    def perform(self, command: Command) -> None:
        if self.dies_committing and isinstance(command, records.Commit):
            return self.crash()
        if self.commands_to_live is not None:
            self.commands_to_live -= 1
            if self.commands_to_live < 0:
                return self.crash()
        if isinstance(command, records.Commit):
            for kind, name, record in command.changes:
                self.world.store.pop((kind, name), None)
                if record is not None:
                    self.world.store[kind, name] = msgpack.encode(record)
                if kind == "node" and getattr(record, "info", None):
                    self.world.joined.add(name)
            self._check_store()
        elif not isinstance(command, Probe):
            super().perform(command)
        else:
            alive, network = self.network.listeners[command.address].alive, self.network
            self.later(
                network.delay(), lambda: self.machine.probed(command.node, alive, network.now)
            )
        return None

    def _check_store(self) -> None:
        """The next head must find each actor and group, and no lease that has ended."""
        machine, stored = self.machine, _load(self.world.store)
        assert stored.actor.keys() == machine.actors.all.keys(), "the store has other actors"
        assert stored.group.keys() == machine.groups.all.keys(), "the store has other groups"
        leases = [actor.lease for actor in stored.actor.values() if actor.lease]
        leases += (n for g in stored.group.values() for n in (*g.bundles.values(), *g.leaving))
        for lease in leases:
            assert lease.id in machine.scheduler.ledger.leases, f"the store still has {lease}"

    def crash(self) -> None:
        """So do the managers in its process. Another head follows after a while."""
        super().crash()
        for manager in self.world.managers.values():
            if not manager.conduct.apart:
                manager.crash()
        self.network.after(self.world.head_downtime_s, self.world.restart_head)

    def check(self) -> None:
        if not self.alive:
            return
        machine, ledger = self.machine, self.machine.scheduler.ledger
        machine.scheduler.check()
        for node, account in ledger.accounts.items():
            state = machine.fleet.members[node].state
            assert state is (NodeState.READY if account.open else NodeState.DRAINING), node
            member = machine.fleet.members[node]
            assert account.cluster == member.cluster, f"{node} is counted in two clusters"
            assert member.heading in machine.fleet.clusters, f"{node} is bound for no cluster"
            assert not account.open or account.on_loan == (member.lender is not None), node
        assert {*machine.actors.by_lease, *machine.groups.by_lease} <= ledger.leases.keys()
        for group in machine.groups.all.values():
            nodes = [lease.node for lease in group.bundles.values()]
            if group.strategy.startswith("strict"):
                expected = len(nodes) if group.strategy == "strict_spread" else min(1, len(nodes))
                assert len(set(nodes)) == expected, f"{group.id} is not {group.strategy}: {nodes}"
            assert len(group.pending) in (0, len(group.asked)), f"{group.id} holds half of a gang"


class World:
    def __init__(
        self,
        seed: int = 0,
        latency_s: float = 0.0002,
        settings: HeadSettings | None = None,
        policy: Policy | None = None,
    ) -> None:
        self.policy = policy
        self.network = Network(seed, latency_s)
        self.settings = settings or HeadSettings()
        self.admin = Token("admin-0", "secret")
        self.store: dict[tuple[str, str], bytes] = {
            ("cluster", ""): msgpack.encode(records.Cluster("c", "secret")),
            ("token", self.admin.id): msgpack.encode(records.Token("admin", self.admin.verifier)),
        }
        self.cluster_of: dict[str, str] = {}  # For each client, actor and job.
        self.removed: set[str] = set()  # Virtual clusters that were removed by force,
        self.rushed: set[str] = set()  # or were resized with a deadline.
        self.joined: set[str] = set()
        self.abandoned: set[str] = set()  # Launches that were under way when their manager died.
        self.head_downtime_s = 1.0
        self.head = SimHead(self, epoch=1)
        self.managers: dict[str, SimManager] = {}
        self.nodes: dict[str, SimNode] = {}  # Those that are alive.
        self.clients: list[SimClient] = []
        self.actors: dict[str, SimActor] = {}
        self.groups: list[SimGroup] = []
        self.payloads: list[list[Item]] = []
        self.run = self.network.run
        self.numbers = itertools.count(1)

    @property
    def now(self) -> float:
        return self.network.now

    def restart_head(self) -> None:
        self.head = SimHead(self, self.head.machine.membership.epoch + 1)
        for manager in list(self.managers.values()):
            if not manager.conduct.apart:
                manager.succeed()
        self.head.step()

    def token_for(self, node: str | None) -> str:
        return str(self.admin) if node is None else self.head.machine.keyring.for_node(node)

    def manage(self, kind: NodeType, conduct: Conduct | None = None) -> SimManager:
        """Add a manager, and wait until the head knows of it."""
        manager = self.managers[kind.name] = SimManager(self, kind, conduct or Conduct(), Service())
        self.run(60, until=lambda: kind.name in self.head.machine.fleet.pools)
        return manager

    def divisible(self) -> set[str]:
        clusters = self.head.machine.fleet.clusters.values()
        return {cluster.name for cluster in clusters if cluster.name and cluster.divisible}

    def user(self, name: str, weight: float) -> Token:
        token = Token(f"{name}-0", "secret")
        self.client().await_answer(CreateToken, token.id, "user", token.verifier, "", weight)
        return token

    def client(
        self, inside: SimWorker | None = None, cluster: str = "", token: Token | None = None
    ) -> SimClient:
        token = token or self.admin
        name = f"{inside.root}/" if inside else f"{user_of(token.id)}@"
        self.clients.append(
            SimClient(self, f"{name}{next(self.numbers)}", inside, cluster, str(token))
        )
        return self.clients[-1]

    def start_node(
        self, kind: NodeType, node: str | None = None, lifetime_s: float | None = None
    ) -> SimNode:
        """Start the node of a launch or, with no id, one by hand."""
        name = node or f"by-hand-{next(self.numbers)}"
        info = NodeInfo(node, kind.name, kind.total, kind.labels, name, 0)
        started = self.nodes[name] = SimNode(self, name, info, node and kind.name, lifetime_s)
        started.start()
        return started

    def node_ended(self, node: SimNode) -> None:
        del self.nodes[node.name]
        for manager in self.managers.values():
            if instance := manager.instances.get(node.name):
                instance.seen = Sighting(Stage.ENDED, "it exited")

    def unsettled(self) -> list[Item]:
        return [i for c in self.clients if c.alive for i in c.items if i.outcome is None]

    def leftovers(self) -> list[str]:
        """What is still held or under way. Empty once the cluster is at rest."""
        head = self.head.machine
        found = [f"lease {lease}" for lease in head.scheduler.ledger.leases.values()]
        found += [f"demand {key}" for key in head.scheduler.requests]
        found += [*head.actors.all, *head.groups.all, *head.actors.fixed]
        found += [*head.jobs.unfinished, *filter(None, head.fleet.clusters)]
        found += [
            f"{n.name} serves {n.account.cluster}" for n in self.nodes.values() if n.account.cluster
        ]
        for member in head.fleet.members.values():
            if member.state is not NodeState.READY or (member.pool and member.id not in self.nodes):
                found.append(f"{member.id} is {member.state}")
        for name, manager in self.managers.items():
            pool = head.fleet.pools[name]
            if len(manager.instances) != min(
                pool.maximum, max(pool.minimum, pool.type.spare_nodes)
            ):
                found.append(f"the provider of {name} holds {list(manager.instances)}")
        found += [
            f"the store has {k} {n}"
            for k, n in self.store
            if k in ("actor", "group", "recipe", "virtual")
        ]
        for node in self.nodes.values():
            found += [f"{node.name} holds {lease}" for lease in node.machine.leases.ledger.leases]
            found += [f"{node.name} keeps {worker}" for worker in node.workers]
            found += [f"{node.name} has a loan" for _ in node.machine.leases.loans.by_worker]
            dead = node.machine.leases.owners.keys() - {c.name for c in self.clients if c.alive}
            found += [f"{node.name} remembers {owner}" for owner in dead]
        return found
