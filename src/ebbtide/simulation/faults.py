"""One seeded run: random work under random faults, then calm, in which everything must settle.

python -m ebbtide.simulation.faults FIRST_SEED [COUNT]
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD
from ebbtide.scaling.fleet import Purpose
from ebbtide.scaling.policy import Policy, Waterfall
from ebbtide.simulation import outcomes
from ebbtide.simulation.client import SimClient
from ebbtide.simulation.node import SimNode
from ebbtide.simulation.provider import Conduct, SimManager
from ebbtide.simulation.residents import Residents
from ebbtide.simulation.teams import Teams
from ebbtide.simulation.world import World, node_type

STORM_S = 8.0
PARTITION_S = 10.0
CALM_S = 600.0
HEARTBEAT_TIMEOUT_S = 3.0
DURABLE_HEARTBEAT_TIMEOUT_S = 5.0


class SimulationFailure(AssertionError):
    pass


def run(seed: int) -> World:
    storm = Storm(seed)
    try:
        storm.blow()
        storm.settle()
    except Exception as error:
        history = "\n".join(
            f"{at:10.5f} {who}: {what!s:.200}"
            for at, who, what in [*storm.world.network.history][-40:]
        )
        raise SimulationFailure(
            f"seed {seed} failed: {error!r}\nReplay: python -m {__spec__.name} {seed}\n{history}"
        ) from error
    return storm.world


class Storm:
    def __init__(self, seed: int) -> None:
        self.durable = seed % 5 != 0  # The rest are private clusters, where a lost link is final.
        timeout = DURABLE_HEARTBEAT_TIMEOUT_S if self.durable else HEARTBEAT_TIMEOUT_S
        settings = HeadSettings(
            timeout,
            2.0,
            orphan_timeout=40.0,
            client_timeout=20.0,
            preemption_notice=0.4,
            durable=self.durable,
        )
        policy = Waterfall() if seed % 7 < 3 else Policy()
        self.world = World(seed, (0.0001, 0.001, 0.02)[seed // 3 % 3], settings, policy)
        self.random = self.world.network.random
        # Every third run has planned changes only, so no rerun and no failure has an excuse.
        self.gentle = seed % 3 == 0
        self.residents = Residents(self) if seed % 2 == 0 else None
        self.teams = Teams(self) if seed % 4 < 2 else None

    def blow(self) -> None:
        world, random = self.world, self.random
        for name, cpu, gpu, custom in (("small", 2, 0, None), ("large", 4, 2, {"licence": 1})):
            limits = {"max_nodes": random.randint(1, 3), "min_nodes": random.randint(0, 1)}
            conduct = Conduct(
                boot_s=(0.05, random.choice([0.1, 2.0])),
                call_s=random.choice([0.01, 0.5]),
                stop_s=random.choice([0.01, 2.0]),
                lag_s=random.choice([0.0, 1.0]),
                failures=random.choice([0.0, 0.3]),
                duds=random.choice([0.0, 0.2]),
                history_s=random.choice([0.0, 5.0]),
                calls_per_s=random.choice([2.0, 1000.0]),
                throttles=random.choice([0.0, 0.3]),
                refusals=random.choice([0.0, 0.0, 0.2]),
                blocks=random.choice([0.0, 0.0, 0.2]),
                apart=self.durable and random.random() < 0.5,
                lifetime_s=None if self.gentle else random.choice([None, None, None, 9.0]),
                flickers=0.0 if self.durable else random.choice([0.0, 0.3]),
            )
            limits |= {"spare_nodes": random.choice([0, 0, 0, 1]), "priority": random.randint(0, 1)}
            world.manage(node_type(name, cpu, gpu, custom, boot_timeout=6, **limits), conduct)
        self.operator = world.client()
        world.run(1, until=lambda: self.operator.machine.tether.welcome)
        world.client()
        events = self.planned() if self.gentle else self.planned() | self.faults()
        events |= self.residents.events() if self.residents else {}
        events |= self.teams.events() if self.teams else {}
        # Neither of these is any excuse for a lost call: no node, worker or client is hurt.
        events |= {self.crash_head: 3, self.cut_head_link: 3} if self.durable else {}
        events |= {self.split_brain: 3} if self.durable and not self.gentle else {}
        end = world.now + STORM_S
        while world.now < end:
            random.choices(list(events), list(events.values()))[0]()
            world.run(random.expovariate(random.choice([3, 10, 300])))

    def planned(self) -> dict[Callable[[], object], int]:
        return {
            self.submit: 12,
            self.map: 3,
            lambda: [self.client().submit(0.001, priority=-n) for n in range(40)]: 1,
            self.cancel: 2,
            self.resize: 2,
            self.drain: 2,
            self.consolidate: 3,
            self.disturb_manager: 2,
            self.add_client: 1,
            self.look: 1,
            lambda: self.world.start_node(node_type("manual", 1)): 1,
            lambda: self.with_node(SimNode.terminate, hurts=False): 1,
            lambda: self.client().pause(self.random.uniform(0, 4)): 1,
            lambda: self.world.head.pause(self.random.uniform(0, 5)): 1,
            lambda: self.random.choice([*self.world.managers.values()]).pause(2): 1,
        }

    def faults(self) -> dict[Callable[[], object], int]:
        return {
            lambda: self.with_node(SimNode.crash): 1,
            lambda: self.with_node(lambda node: node.pause(self.random.uniform(0, 6))): 1,
            lambda: self.with_node(self.sever): 2,
            lambda: self.with_node(self.evict): 1,
            lambda: self.with_node(self.give_notice): 1,
            self.kill_worker: 3,
            self.kill_client: 1,
            lambda: self.client().submit(0.01, poison=True, **self.options()): 1,
        }

    def crash_head(self) -> None:
        self.world.head_downtime_s = self.random.choice([0.01, 0.5, 3.0])
        if self.random.random() < 0.5:
            self.world.head.commands_to_live = self.random.randrange(30)
        else:
            self.world.head.dies_committing = True

    def split_brain(self) -> None:
        """An actor's node and one caller lose the head, and both sides go on calling the actor."""
        hosts = [w for node in self.world.nodes.values() for w in node.workers.values() if w.actor]
        hosts = [w for w in hosts if w.actor and w.actor.traits.restarts] or hosts
        if not hosts or not self.world.head.alive:
            return
        near, far = self.world.client(), self.operator
        host = self.random.choice(hosts)
        near.submit(0.01, to=host.actor)
        self.world.run(0.2)
        host.node.hurt = True
        self.world.start_node(node_type("manual", 2, 1))
        for manager in self.world.managers.values():  # Or its provider would soon stop it.
            manager.pause(PARTITION_S)
        for process in (host.node, near):
            process.cut_off_until = self.world.now + PARTITION_S
            if end := process.ends.get(HEAD):
                end.sever()
        for second, caller in itertools.product(range(int(PARTITION_S)), (near, far)):
            self.world.network.after(second, partial(caller.submit, 0.01, to=host.actor))

    def cut_head_link(self) -> None:
        ends = [
            end
            for end in self.world.head.ends.values()
            if not isinstance(end.other.process, SimManager)
        ]
        if ends:
            end = self.random.choice(ends)
            if (
                self.gentle
                or self.random.random() < 0.7
                or not end.other.process.machine.tether.welcome
            ):
                return end.sever()
            self.random.choice([end, end.other]).mute = True
            if isinstance(end.other.process, SimNode):
                end.other.process.hurt = True
        return None

    def client(self) -> SimClient:
        return self.random.choice([c for c in self.world.clients if c.alive and not c.inside])

    def options(self) -> dict[str, Any]:
        choice = self.random.choice
        return {
            "cpu": choice([1, 1, 1, 0.3, 2, 4, 64]),
            "resources": choice([None, None, None, {"licence": 1}]),
            "placement": choice(["pack", "pack", "spread"]),
            "priority": choice([0, 0, 0, 1]),
            "preemptible": not self.gentle and choice([False, False, True]),
            "retries": choice([0, 1, 3]),
            "timeout": choice([None, None, None, 0.35]),
        }

    def submit(self) -> None:
        seconds, most = self.random.choice([(0.00001, 60), (0.003, 30), (0.2, 6), (2.0, 3)])
        count, large = self.random.randint(1, most), self.random.random() < 0.1
        self.client().submit(seconds, count, large=large, **self.options())

    def map(self) -> None:
        count = self.random.randint(1, 150)
        durations = self.random.choices([0.00001, 0.002, 0.5], [200, 20, 1], k=count)
        poison = None if self.gentle or self.random.random() < 0.7 else count // 2
        self.client().map(durations, poison, **self.options())

    def cancel(self) -> None:
        client = self.client()
        if waiting := [item for item in client.items if item.outcome is None]:
            client.cancel(self.random.choice(waiting))

    def look(self) -> None:
        """Whatever state things are in, the head can describe them, and its figures add up."""
        self.client().ask(m.GetOverview, 100, True)
        if self.world.head.alive:
            meter = self.world.head.machine.meter
            assert all(meter.latest.used[name] <= n for name, n in meter.latest.total.items())
            assert 0 <= meter.spending.idle_node_seconds <= meter.spending.node_seconds + 1e-6

    def resize(self) -> None:
        maximum = self.random.randint(0, 3)
        name = self.random.choice(list(self.world.managers))
        self.operator.ask(m.SetLimits, name, self.random.randint(0, maximum), maximum)

    def drain(self) -> None:
        self.with_node(lambda n: self.operator.ask(m.DrainNode, n.machine.id, None), hurts=False)

    def consolidate(self) -> None:
        """As the autoscaler would, but whether or not it is wise, so that many are called off."""
        head = self.world.head
        members = [n for n in head.machine.fleet.members.values() if n.pool and n.state == "ready"]
        if members:
            member, membership = self.random.choice(members), head.machine.membership

            def drain() -> None:
                if member.state == "ready":
                    membership.drain(member, None, "a whim", self.world.now, Purpose.CONSOLIDATE)

            head.happen(drain)

    def disturb_manager(self) -> None:
        manager = self.random.choice([*self.world.managers.values()])
        if manager.conduct.apart and manager.alive and self.random.random() < 0.5:
            manager.crash()
        elif manager.conduct.apart and (end := manager.ends.get(HEAD)):
            end.sever()

    def give_notice(self, node: SimNode) -> None:
        for manager in self.world.managers.values():
            manager.give_notice(node.name, self.random.choice([0.5, 3.0]))

    def evict(self, node: SimNode) -> None:
        self.operator.ask(m.DrainNode, node.machine.id, self.random.choice([0.0, 0.5]))

    def add_client(self) -> None:
        if sum(not client.inside for client in self.world.clients) < 5:
            self.world.client()

    def with_node(self, action: Callable[[SimNode], object], hurts: bool = True) -> None:
        if self.world.nodes:
            node = self.random.choice(list(self.world.nodes.values()))
            node.hurt |= hurts
            action(node)

    def sever(self, node: SimNode) -> None:
        if node.ends:
            self.random.choice(list(node.ends.values())).sever()

    def kill_worker(self) -> None:
        if workers := [w for node in self.world.nodes.values() for w in node.workers.values()]:
            worker = self.random.choice(workers)
            worker.hurt = True
            worker.die("was killed by SIGKILL")

    def kill_client(self) -> None:
        if (client := self.client()) is not self.operator:
            client.crash()

    def settle(self) -> None:
        world = self.world
        world.run(60, until=lambda: world.head.alive)
        world.head.commands_to_live, world.head.dies_committing = None, False
        world.run(PARTITION_S)
        world.run(60, until=lambda: world.head.machine.fleet.pools.keys() == world.managers.keys())
        most = 2 + 40 * bool(self.residents) + 60 * bool(self.teams)
        for name, manager in world.managers.items():
            conduct = manager.conduct
            conduct.failures = conduct.duds = conduct.blocks = conduct.refusals = 0.0
            conduct.lifetime_s = None
            self.operator.ask(m.SetLimits, name, self.random.randint(0, 1), most)
        if self.teams:
            world.run(1)
            self.teams.make_room()
        if self.residents:
            self.residents.dismiss()
        end = world.now + CALM_S
        world.run(10)
        if self.teams:
            while world.now < end and world.unsettled():
                world.run(5)
            self.teams.disband()
        while world.now < end and (world.unsettled() or world.leftovers()):
            world.run(5)
        assert not world.unsettled(), f"{len(world.unsettled())} calls never finished"
        assert not world.leftovers(), f"not at rest: {world.leftovers()}"
        outcomes.check(world, self.gentle)


if __name__ == "__main__":
    first, count = map(int, [*sys.argv[1:], "1"][:2])
    for number in range(first, first + count):
        run(number)
    print(f"{count} passed, 0 failed")
