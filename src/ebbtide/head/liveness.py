"""Finding out that a node is dead: by its silence, or sooner by a refused connection."""

import itertools
from collections.abc import Iterable

from ebbtide.head.membership import Membership, Session, known_address
from ebbtide.model.machine import NEVER, Command
from ebbtide.model.nodes import NodeState
from ebbtide.scaling.fleet import Fleet

PROBE_EVERY_S = 0.25
MAX_PROBES = 32  # At a time, in turn.
# While this many nodes come back between two sweeps, the rest are only waiting their turn.
RUSH = 32


class Probe(Command):
    """Try to connect to a node. Answered by `probed`, unless nothing at all is heard."""

    node: str
    address: str


class Liveness:
    def __init__(self, fleet: Fleet, membership: Membership, commands: list[Command]) -> None:
        self._fleet = fleet
        self._membership = membership
        self._settings = membership.settings
        self._commands = commands
        self._swept_at = self._sweep_at = NEVER
        self._probe_at = 0.0
        self._rejoins = 0

    @property
    def wake_at(self) -> float:
        return min(self._sweep_at, self._probe_at if self._membership.detached else NEVER)

    def joined(self, session: Session, again: bool) -> None:
        if again:
            self._rejoins += 1
        elif self._settings.durable and session.member.info is not None:
            self._commands.append(Probe(session.member.id, session.member.info.address))

    def lost(self, session: Session, now: float) -> None:
        """Its connection broke. If it can come back, it is given up only once it is found dead."""
        if not self._settings.durable:
            self._membership.give_up(session, "its connection closed", now)
            return
        self._membership.detach(session)
        if len(self._membership.detached) <= MAX_PROBES:
            self._probe_at = now

    def probed(self, node: str, answered: bool, now: float) -> None:
        """A refusal means death only at an address where the head has reached the node before."""
        membership, member = self._membership, self._fleet.members.get(node)
        if answered and member is not None and not member.probed:
            member.probed = True
            self._fleet.changed.add(node)
        elif not answered:
            if node in membership.detached and membership.sessions[node].member.probed:
                membership.give_up(membership.sessions[node], "its process has ended", now)
            if membership.unfenced.get(node, (0, None))[1]:
                del membership.unfenced[node]

    def probe(self, suspects: Iterable[str], now: float) -> None:
        """Try the nodes that are out of touch, and these lost ones."""
        if now < self._probe_at:
            return
        self._probe_at = now + PROBE_EVERY_S
        unfenced, detached = self._membership.unfenced, self._membership.detached
        places = {node: unfenced[node][1] for node in suspects if node in unfenced}
        for node in list(itertools.islice(detached, MAX_PROBES)):
            detached[node] = detached.pop(node)
            places[node] = known_address(self._membership.sessions[node].member)
        self._commands += (Probe(node, address) for node, address in places.items() if address)

    def sweep(self, now: float) -> None:
        """Give up on nodes that are silent, and on launches that are stuck."""
        if self._swept_at <= now < self._sweep_at:
            return
        membership, sessions = self._membership, self._membership.sessions
        interval, timeout = self._settings.heartbeat_s, self._settings.heartbeat_timeout
        # If the head itself was paused, the silence may be its own.
        paused = now - self._swept_at > 2 * interval
        rush, self._rejoins, self._swept_at = self._rejoins >= RUSH, 0, now
        membership.unfenced = {n: lost for n, lost in membership.unfenced.items() if lost[0] > now}
        for session in list(sessions.values()):
            if paused or (rush and session.peer is None):
                session.heard_at = now
            elif now >= session.heard_at + timeout:
                reason = f"it was silent for {timeout:g} s"
                membership.depart(session.member, reason, now, planned=False)
                continue
            if session.expires_at < NEVER:
                membership.mind_time_limit(session, now)
        quietest = min((session.heard_at for session in sessions.values()), default=NEVER)
        self._sweep_at = min(now + interval, max(quietest + timeout, now + len(sessions) * 1e-5))
        self._give_up_launches(now)

    def _give_up_launches(self, now: float) -> None:
        for pool in self._fleet.pools.values():
            for member in pool.having(NodeState.BOOTING):
                if now - member.since > pool.type.boot_timeout:
                    reason = f"it did not join within {pool.type.boot_timeout:g} s"
                    reason += f": {member.delay}" * bool(member.delay)
                    self._membership.depart(member, reason, now, planned=False)
