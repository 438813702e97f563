"""The leases of a Ray cluster, and the step that brings them to the size that is wanted."""

import concurrent.futures
import contextlib
import math
import time
import warnings
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ebbtide
from ebbtide.ray.demand import Ask, Resources, Sighting, Survey, fits, place
from ebbtide.ray.host import Health, RayHost, Started

FIRST_BACKOFF_S, MAX_BACKOFF_S = 1.0, 60.0
# Ray reports demand every second, so work that has just landed may still show as pending.
SETTLE_S = 2.5
State = Literal["waiting", "starting", "running", "draining"]


class RayNode(NamedTuple):
    state: State
    node_id: str | None  # The ebbtide node, once it has a lease.
    ray_id: str | None  # As in `ray.nodes()`, once it has started.


class Size(NamedTuple):
    minimum: int
    maximum: int
    idle_timeout: float = math.inf


@dataclass(eq=False)
class Member:
    actor: ebbtide.Actor
    call: concurrent.futures.Future[Any]  # One at a time, so a silent node delays no other.
    state: State = "waiting"
    node_id: str | None = None
    ray_id: str | None = None
    evicted: bool = False  # Its ebbtide node is draining.
    seen: Sighting | None = None
    settled_at: float = math.inf


class Fleet:
    """One thread calls `step`. Others may set `size`, and read."""

    def __init__(
        self,
        leases: ebbtide.Client,
        shape: Resources,
        head: ebbtide.Actor,
        address: str,
        token: str,
    ) -> None:
        self.size = Size(0, 0)
        self.members: list[Member] = []
        self.failure: Exception | None = None  # Of the last start, until one succeeds.
        self._leases, self._shape, self._head = leases, shape, head
        self._address, self._token = address, token
        self._unmet: list[Ask] = []
        self._backoff_s, self._retry_at = FIRST_BACKOFF_S, 0.0

    def step(self) -> None:
        for member in list(self.members):
            if member.call.done():
                self._hear(member)
        survey: Survey = self._head.survey().result()
        for member in list(self.members):
            if member.ray_id is not None:
                self._see(member, survey.nodes.get(member.ray_id))
        self._resize(survey, self.size)

    def release(self, member: Member) -> None:
        end(self._leases, member.actor, member.call)
        self.members = [other for other in self.members if other is not member]

    def reasons(self) -> list[str]:
        """A sentence for each thing that waits."""
        reasons = [f"the last Ray node did not start: {self.failure}"] if self.failure else []
        for member in self.members:
            if member.state == "waiting":
                with contextlib.suppress(ebbtide.NotFound):
                    reasons.append(f"a Ray node has no lease: {self._leases.why(member.actor)}")
            elif member.state == "starting":
                reasons.append(f"a Ray node is starting on {member.node_id}")
            elif member.state == "draining":
                held = member.seen.activity if member.seen else ""
                reasons.append(
                    f"a Ray node on {member.node_id} is draining, and leaves once it has no task, "
                    f"actor or object in use{held and f' (Ray says: {held})'}"
                )
        for ask in self._unmet:
            possible = all(fits(bundle, self._shape) for bundle in ask.bundles)
            cause = (
                f"the cluster may have at most {self.size.maximum} nodes"
                if possible
                else f"a node has only {self._shape}"
            )
            bundles = " + ".join(map(str, ask.bundles))
            reasons.append(f"Ray has no room for {ask.copies} of {bundles}: {cause}")
        return reasons

    def _hear(self, member: Member) -> None:
        try:
            reply: Started | Health = member.call.result()
        except Exception as error:
            self._lose(member, error)
            return
        if isinstance(reply, Started):
            member.ray_id, member.state = reply.ray_id, "running"
            member.settled_at = time.monotonic() + SETTLE_S
            self.failure, self._backoff_s = None, FIRST_BACKOFF_S
        elif reply.ended:
            self._lose(member, ebbtide.ActorLost(reply.ended))
            return
        else:
            member.node_id, member.evicted = reply.node_id, member.evicted or reply.draining
        if member.state != "waiting":
            member.call = member.actor.health()
        elif member.evicted:
            self.release(member)
        else:  # Asked only now, so a member that is waiting is sure to hold no work.
            member.state, member.call = "starting", member.actor.start(self._token, self._address)

    def _see(self, member: Member, seen: Sighting | None) -> None:
        if seen is None:
            if member.seen is not None:
                self._lose(member, ebbtide.ActorLost("Ray has marked it dead"))
            return
        member.seen, self._shape = seen, seen.total
        if member.evicted and member.state == "running":
            self._drain(member, only_if_idle=False)

    def _lose(self, member: Member, error: Exception) -> None:
        self.release(member)
        if member.ray_id is None:
            self.failure, self._retry_at = error, time.monotonic() + self._backoff_s
            self._backoff_s = min(2 * self._backoff_s, MAX_BACKOFF_S)
            warn(f"a Ray node did not start: {error}")
        elif member.state != "draining":
            warn(f"the Ray node on {member.node_id} was lost: {error}")

    def _resize(self, survey: Survey, size: Size) -> None:
        staying = [m for m in self.members if m.state != "draining" and not m.evicted]
        staying.sort(key=_cheapness)
        while len(staying) > size.maximum:
            self._retire(staying.pop(), only_if_idle=False)

        # A node that is new or on its way counts as empty, so the same demand never asks twice.
        now = time.monotonic()
        free = [m.seen.free if m.seen and now > m.settled_at else self._shape for m in staying]
        pending = place(survey.pending, free, self._shape, size.maximum)
        floor = place(survey.floor, [self._shape] * len(staying), self._shape, size.maximum)
        self._unmet = pending.unmet + floor.unmet
        needed = pending.used | floor.used | set(range(size.minimum))

        for index, member in enumerate(staying):
            idle_s = member.seen.idle_s if member.seen else None
            expired = idle_s is not None and idle_s >= size.idle_timeout
            if index not in needed and (expired or member.state == "waiting"):
                self._retire(member, only_if_idle=True)
        if now >= self._retry_at:
            for _ in range(len(staying), max(needed, default=-1) + 1):
                actor = self._leases.actor(RayHost)
                self.members = [*self.members, Member(actor, actor.health())]

    def _retire(self, member: Member, only_if_idle: bool) -> None:
        """One that is starting may have work already, so it is left for a later step."""
        if member.state == "waiting":
            self.release(member)
        elif member.state == "running":
            self._drain(member, only_if_idle)

    def _drain(self, member: Member, only_if_idle: bool) -> None:
        if self._head.drain(member.ray_id, only_if_idle).result():
            member.state = "draining"


def _cheapness(member: Member) -> tuple[float, ...]:
    """Sorts last the members that cost least to give up."""
    seen = member.seen
    if seen is None:
        return (3 if member.state == "waiting" else 2,)
    return (0, seen.free.get("CPU", 0)) if seen.idle_s is None else (1, seen.idle_s)


def end(client: ebbtide.Client, actor: ebbtide.Actor, call: concurrent.futures.Future[Any]) -> None:
    # A client that is closing refuses, and ends its actors itself once no call is left.
    with contextlib.suppress(ebbtide.EbbtideError, RuntimeError):
        client.kill(actor)
    with contextlib.suppress(ebbtide.EbbtideError, RuntimeError):
        client.cancel(call)


def warn(message: str) -> None:
    warnings.warn(message, ebbtide.SchedulingWarning, stacklevel=2)
