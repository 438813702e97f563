"""A simulated manager: the real machine, over a provider that is slow, late and fails."""

from typing import TYPE_CHECKING

from msgspec import Struct

from ebbtide.managers.machine import LaunchNode, ListNodes, ManagerMachine, StopNode
from ebbtide.model.machine import HEAD, Command
from ebbtide.model.nodes import NodeType
from ebbtide.simulation.network import Process

if TYPE_CHECKING:
    from ebbtide.simulation.world import World


class Conduct(Struct):
    """How the provider behaves."""

    boot_s: tuple[float, float] = (0.1, 0.2)
    call_s: float = 0.01
    stop_s: float = 0.05  # How long a stopped node stays listed.
    lag_s: float = 0.0
    list_every_s: float = 1.0
    failures: float = 0.0  # The chance that a call fails, before or after taking effect.
    duds: float = 0.0  # The chance that a launch never boots.


class Instance(Struct):
    listed_from: float
    ending: str | None = None
    stopping: bool = False


class SimManager(Process[ManagerMachine]):
    def __init__(self, world: "World", node_type: NodeType, conduct: Conduct) -> None:
        machine = ManagerMachine(
            node_type, conduct.list_every_s, conduct.lag_s, world.settings.durable
        )
        super().__init__(world.network, f"manager of {node_type.name}", machine)
        self.world = world
        self.type = node_type
        self.conduct = conduct
        self.instances: dict[str, Instance] = {}
        self.launches: list[str] = []
        self.stops: list[str] = []
        self._connect()

    def _connect(self) -> None:
        self.network.connect(self, HEAD, "head", str(self.world.admin))
        self.step()

    def successor(self) -> "SimManager":
        """A manager that knows nothing, over the same provider."""
        heir = SimManager(self.world, self.type, self.conduct)
        heir.instances, heir.launches, heir.stops = self.instances, self.launches, self.stops
        return heir

    def perform(self, command: Command) -> None:
        random = self.network.random
        error = "throttled" if random.random() < self.conduct.failures else None
        works = error is None or random.random() < 0.5
        delay = self.conduct.call_s * random.uniform(0.5, 1.5)
        match command:
            case LaunchNode(node):
                if works:
                    self.network.after(delay / 2, lambda: self._launch(node))
                self.later(delay, lambda: self.machine.launched(node, error, self.network.now))
            case StopNode(node):
                if works:
                    self.network.after(delay / 2, lambda: self._stop(node))
                self.later(delay, lambda: self.machine.stopped(node, error, self.network.now))
            case ListNodes():
                now = self.network.now
                found = {n: i.ending for n, i in self.instances.items() if i.listed_from <= now}
                listing = None if error else found
                self.later(delay, lambda: self.machine.listed(listing, self.network.now))
            case _:
                super().perform(command)

    def _launch(self, node: str) -> None:
        if node in self.instances:
            return
        assert node not in self.world.joined, f"{node} was launched again after it had joined"
        random = self.network.random
        self.launches.append(node)
        self.instances[node] = Instance(self.network.now + random.uniform(0, self.conduct.lag_s))
        if random.random() >= self.conduct.duds:
            self.network.after(random.uniform(*self.conduct.boot_s), lambda: self._boot(node))

    def _boot(self, node: str) -> None:
        if node in self.instances and not self.instances[node].stopping:
            self.world.start_node(self.type, node)

    def _stop(self, node: str) -> None:
        instance = self.instances.get(node)
        if instance is None or instance.stopping:
            return
        instance.stopping = True
        self.stops.append(node)
        if process := self.world.nodes.get(node):
            process.crash()
        self.network.after(self.conduct.stop_s, lambda: self.instances.pop(node))

    def check(self) -> None:
        known = self.world.head.machine.fleet.members.keys() | self.world.abandoned
        assert self.instances.keys() <= known, "the provider holds a node that the head forgot"
