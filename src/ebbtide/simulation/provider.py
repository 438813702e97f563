"""A simulated manager: the real machine, over a provider that is slow, late and fails."""

from typing import TYPE_CHECKING

from msgspec import Struct, field, structs

from ebbtide.managers.machine import Failure, LaunchNode, ListNodes, ManagerMachine, StopNode
from ebbtide.model.machine import HEAD, Command
from ebbtide.model.nodes import NodeType
from ebbtide.model.provision import Cadence, Sighting, Stage
from ebbtide.simulation.network import Process

if TYPE_CHECKING:
    from ebbtide.simulation.world import World

_RUNNING, _QUEUED = Sighting(Stage.RUNNING), Sighting(Stage.QUEUED, "no capacity")


class Conduct(Struct):
    """How the provider behaves."""

    boot_s: tuple[float, float] = (0.1, 0.2)
    call_s: float = 0.01
    stop_s: float = 0.05  # How long a stopped node stays listed as leaving,
    history_s: float = 0.0  # and then as ended.
    lag_s: float = 0.0
    list_every_s: float = 1.0
    calls_per_s: float = float("inf")
    lifetime_s: float | None = None
    apart: bool = False  # Its manager runs outside the head.
    # The chances that a call fails before or after taking effect, or is throttled,
    failures: float = 0.0
    throttles: float = 0.0
    # that a launch is refused, never boots, or is blocked,
    refusals: float = 0.0
    duds: float = 0.0
    blocks: float = 0.0
    flickers: float = 0.0  # and that a listing leaves out a node that has joined.


class Instance(Struct):
    listed_from: float
    seen: Sighting = _QUEUED
    stopping: bool = False


class Service(Struct):
    """What outlives a manager."""

    instances: dict[str, Instance] = field(default_factory=dict)
    history: dict[str, float] = field(default_factory=dict)  # Until when ended nodes are listed.
    launches: list[str] = field(default_factory=list)
    attempts: list[float] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)


class SimManager(Process[ManagerMachine]):
    def __init__(self, world: "World", kind: NodeType, conduct: Conduct, service: Service) -> None:
        cadence = Cadence(conduct.list_every_s, 0.0, conduct.lag_s, conduct.calls_per_s, 1, 64)
        name = f"manager {next(world.numbers)} of {kind.name}"
        machine = ManagerMachine(
            name,
            structs.replace(kind, standalone=conduct.apart),
            cadence,
            embedded=not conduct.apart,
        )
        super().__init__(world.network, name, machine, str(world.admin))
        self.world = world
        self.type = kind
        self.conduct = conduct
        self.service = service
        self.instances, self.launches, self.stops = (
            service.instances,
            service.launches,
            service.stops,
        )
        if self.network.connect(self, HEAD, "head", self.token):
            self.step()
        else:
            self.crash()

    def succeed(self) -> None:
        """A manager that knows nothing takes over the same provider."""
        heir = SimManager(self.world, self.type, self.conduct, self.service)
        self.world.managers[self.type.name] = heir

    def crash(self) -> None:
        if self.alive and self.conduct.apart:
            self.network.after(self.network.random.choice([0.01, 1.0, 4.0]), self.succeed)
        self.world.abandoned |= {n for n, known in self.machine.instances.items() if known.busy}
        super().crash()

    def perform(self, command: Command) -> None:
        if not isinstance(command, LaunchNode | StopNode | ListNodes):
            return super().perform(command)
        conduct, random, network = self.conduct, self.network.random, self.network
        failure = None
        if random.random() < conduct.throttles:
            failure = Failure("slow down", "throttled")
        elif random.random() < conduct.failures:
            failure = Failure("timed out")
        works = failure is None or (failure.kind == "unclear" and random.random() < 0.5)
        delay = conduct.call_s * random.uniform(0.5, 1.5)
        if isinstance(command, LaunchNode):
            node = command.node
            self.service.attempts.append(network.now)
            if node not in self.instances and random.random() < conduct.refusals:
                failure = Failure("over quota", "refused")
            elif works:
                network.after(delay / 2, lambda: self._launch(node, command.again))
            self.later(delay, lambda: self.machine.launched(node, failure, network.now))
        elif isinstance(command, StopNode):
            if works:
                network.after(delay / 2, lambda: self._stop(command.node))
            self.later(delay, lambda: self.machine.stopped(command.node, failure, network.now))
        else:
            listing = failure or self._listing()
            self.later(delay, lambda: self.machine.listed(listing, network.now))
        return None

    def _listing(self) -> dict[str, Sighting]:
        now, talking = self.network.now, self.world.head.machine.membership.sessions
        ended = {
            n: Sighting(Stage.ENDED) for n, until in self.service.history.items() if until > now
        }
        return ended | {
            node: instance.seen
            for node, instance in self.instances.items()
            if instance.listed_from <= now
            if node not in talking or self.network.random.random() >= self.conduct.flickers
        }

    def _launch(self, node: str, again: bool) -> None:
        if node in self.instances:
            return
        if node in self.launches:
            assert again, f"{node} was launched twice, with no warning to its provider"
            self.world.abandoned.add(node)
        random = self.network.random
        self.launches.append(node)
        self.instances[node] = Instance(self.network.now + random.uniform(0, self.conduct.lag_s))
        if random.random() < self.conduct.blocks:
            self.instances[node].seen = Sighting(Stage.BLOCKED, "no such image")
        elif random.random() >= self.conduct.duds:
            self.network.after(random.uniform(*self.conduct.boot_s), lambda: self._boot(node))

    def _boot(self, node: str) -> None:
        if node in self.instances and self.instances[node].seen is _QUEUED:
            self.instances[node].seen = _RUNNING
            process = self.world.start_node(self.type, node, self.conduct.lifetime_s)
            if self.conduct.lifetime_s is not None:
                self.network.after(self.conduct.lifetime_s, process.take_away)

    def give_notice(self, node: str, seconds: float) -> None:
        """Only a listing shows it, as when no signal reaches the node."""
        if node in self.instances and (process := self.world.nodes.get(node)):
            self.instances[node].seen = Sighting(Stage.LEAVING, "a spot notice")
            self.network.after(seconds, process.take_away)

    def _stop(self, node: str) -> None:
        instance = self.instances.get(node)
        if instance is None or instance.stopping:
            return
        instance.stopping = True
        self.stops.append(node)
        if process := self.world.nodes.get(node):
            process.crash()
        if instance.seen.stage is not Stage.ENDED:
            instance.seen = Sighting(Stage.LEAVING)
        self.network.after(self.conduct.stop_s, lambda: self._clear(node))

    def _clear(self, node: str) -> None:
        del self.instances[node]
        self.service.history[node] = self.network.now + self.conduct.history_s

    def check(self) -> None:
        known = self.world.head.machine.fleet.members.keys() | self.world.abandoned
        costing = {n for n, i in self.instances.items() if i.seen.stage is not Stage.ENDED}
        assert self.conduct.flickers or costing <= known, (
            "the provider holds a node that the head forgot"
        )
