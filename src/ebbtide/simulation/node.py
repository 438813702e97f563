"""A simulated node: the real machine, with simulated workers."""

from functools import partial
from typing import TYPE_CHECKING, Any

from ebbtide.model import messages as m
from ebbtide.model import resources
from ebbtide.model.machine import HEAD, Command, Peer, Send
from ebbtide.model.nodes import NodeInfo
from ebbtide.node.machine import NodeMachine
from ebbtide.node.records import (
    Begin,
    Dispatch,
    Fork,
    Kill,
    PostDraining,
    PostNotice,
    Revoke,
    Share,
)
from ebbtide.scheduling.account import Account
from ebbtide.simulation.network import Process
from ebbtide.simulation.worker import LOCAL_S, SimWorker

if TYPE_CHECKING:
    from ebbtide.simulation.world import World


class SimNode(Process[NodeMachine]):
    def __init__(
        self,
        world: "World",
        name: str,
        info: NodeInfo,
        manager: str | None,
        lifetime_s: float | None,
    ) -> None:
        gpu_ids = [card for card in info.total if card.startswith(resources.CARD)]
        super().__init__(
            world.network,
            name,
            NodeMachine(info, manager, gpu_ids, world.now, lifetime_s),
            world.token_for(info.id),
        )
        self.world = world
        self.total = info.total
        self.workers: dict[str, SimWorker] = {}
        self.hurt = lifetime_s is not None  # A fault or a deadline has touched it, or will.
        self.orders_to_lose = 0
        self._warned_at: dict[str, float] = {}

    @property
    def account(self) -> Account:
        return self.machine.leases.ledger.accounts.get(self.machine.id) or Account.empty("", {}, {})

    def received(self, peer: Peer, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, m.Serve | m.Drain) and self.orders_to_lose:
                self.orders_to_lose -= 1
                continue
            if isinstance(message, m.Serve) and message.deadline_s is not None:
                cluster, world = self.account.cluster, self.world
                forced = cluster in world.removed or cluster in world.rushed or "job-" in cluster
                self.hurt |= self.account.on_loan or forced
            super().received(peer, [message])

    def start(self) -> None:
        if self.network.connect(self, HEAD, "head", self.token):
            self.step()
        else:
            self.crash()

    @property
    def running(self) -> list[SimWorker]:
        """Workers that are in a call and have not been told to die."""
        records = self.machine.pool.workers
        return [
            w for w in self.workers.values() if w.alive and w.running and not records[w.name].killed
        ]

    def terminate(self) -> None:
        """SIGTERM."""
        self.happen(lambda: self.machine.drain.begin(None, self.network.now))

    def take_away(self) -> None:
        if self.alive:
            self.hurt = True
            self.crash()

    def ended(self, worker: SimWorker, how: str) -> None:
        del self.workers[worker.name]
        self.machine.ended(worker.name, how, *worker.take_back(final=True))

    def perform(self, command: Command) -> None:
        match command:
            case Fork(name):
                self.workers[name] = SimWorker(self, name)
            case Dispatch(name, work):
                self.workers[name].give(work)
            case Share(name, caller, key, _):
                self.workers[name].loaded.add((caller, key))
            case Send(str() as name, message) if name in self.workers:
                self.workers[name].hear(message)
            case Begin(name, order):
                self.workers[name].hear(order)
            case Revoke(name):
                self.machine.revoked(name, *self.workers[name].take_back(final=False))
                self.network.after(0, self.step)
            case Kill(name) if name in self.workers:
                record = self.machine.pool.workers[name]
                # A group that is removed, or that makes way for an older one, stops its work.
                self.workers[name].hurt |= bool(
                    record.verdict and "group-" in record.verdict.reason
                )
                if record.verdict and record.verdict.reason == m.PREEMPTED:
                    assert record.seat and record.seat.shape.preemptible, "it was not preemptible"
                    assert name in self._warned_at, "it was preempted with no notice"
                    self.workers[name].hurt = True
                self.network.after(
                    LOCAL_S, partial(self.workers[name].die, "was killed by SIGKILL")
                )
            case PostNotice(name, True):
                self._warned_at[name] = self.network.now
            case PostDraining() | PostNotice() | Kill():
                pass
            case _:
                super().perform(command)

    def check(self) -> None:
        if not self.alive:
            return
        machine = self.machine
        machine.leases.ledger.check()
        held = [(s.lease.id, lane.owner.id) for lane in machine.leases.lanes for s in lane.slots]
        held += [(number, host.lease.owner) for number, host in machine.leases.hosts.items()]
        leases = [n for n in machine.leases.ledger.leases.values() if n.shape.kind != "bundle"]
        leases += [
            loan.scheduler.ledger.leases[n] for n, loan in machine.leases.loans.by_lease.items()
        ]
        assert sorted(held) == sorted((n.id, n.owner) for n in leases), "a lease without one holder"
        for loan in machine.leases.loans.passed_up:
            assert not loan.scheduler.ledger.leases, "lent CPU has two allocators"
        self._check_what_runs()
        holders = [w.outfit.root for w in machine.pool.workers.values()]
        holders += (lane.owner.id for lane in machine.leases.lanes)
        for holder in holders:
            assert self.world.cluster_of[holder] == self.account.cluster, (
                f"{holder} was left behind"
            )
        head = self.world.head.machine.scheduler.ledger
        known = (
            self.world.head.alive
            and machine.id in head.accounts
            and head.accounts[machine.id].reachable
        )
        for lease in leases if known else ():
            assert lease.id < 0 or head.leases.get(lease.id) == lease, f"the head lacks {lease}"

    def _check_what_runs(self) -> None:
        free, ledger = dict(self.total), self.machine.leases.ledger
        for worker in self.running:
            lease = ledger.leases.get(worker.seat.lineage[-1])
            borrowed = lease and worker.actor and lease.id in ledger.account_of(lease).overdrafts
            # A task that has lent resumes at once, as debt. So may the lender of an actor.
            lent = resources.CPU if worker.has_lent or borrowed else None
            resources.add(free, tuple(n for n in worker.seat.shape.needs if n[0] != lent), -1)
        assert min(free.values()) >= 0, f"{self.name} runs more than it has: {free}"

    def crash(self) -> None:
        assert self.hurt or not self.running, f"{self.name} was stopped in the middle of a call"
        super().crash()
        for worker in self.workers.values():
            worker.die("was killed with its node")
        self.world.node_ended(self)
