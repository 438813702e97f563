"""A job's life: wait for its nodes, run, and end with everything that it made.

Its command runs under a detached actor of the same id, which is the root of all its work.
"""

import signal
from collections import deque

from ebbtide.head import records
from ebbtide.head.actors import Actors
from ebbtide.head.clusters import Clusters
from ebbtide.head.logs import Logs
from ebbtide.head.scaler import Scaler
from ebbtide.model import messages as m
from ebbtide.model import status
from ebbtide.model.credentials import Principal
from ebbtide.model.errors import AuthError, NotFound, Refused
from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.plugins import nearest
from ebbtide.model.shape import is_job
from ebbtide.model.status import JobState
from ebbtide.model.virtual import DEFAULT, VirtualCluster, title
from ebbtide.scaling import autoscaler
from ebbtide.scaling.fleet import Fleet
from ebbtide.scaling.supply import Census
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.placement import could_fit

MAX_UNFINISHED = 10_000
MAX_FINISHED = 1000  # Older ones are forgotten, with their logs.


class Jobs:
    def __init__(self, fleet: Fleet, actors: Actors, clusters: Clusters, scaler: Scaler) -> None:
        self.all: dict[str, records.Job] = {}
        self.unfinished: dict[str, records.Job] = {}  # In the order of their turns.
        self.changed: set[str] = set()
        self.logs = Logs()
        self.wake_at = NEVER
        self._fleet = fleet
        self._actors = actors
        self._clusters = clusters
        self._scaler = scaler
        self._finished: deque[str] = deque()
        self._kill_at: dict[str, float] = {}
        self._holdups: dict[str, str] = {}

    def add(self, name: str, job: records.Job) -> None:
        self.all[name] = job
        if job.state.final:
            self._finished.append(name)
        else:
            self.unfinished[name] = job
        self.changed.add(name)

    def find(self, name: str, principal: Principal | None = None) -> records.Job:
        """With a principal, only if that may see its output and stop it."""
        if name not in self.all:
            raise NotFound(f"there is no job {name!r}")
        if principal is not None and not principal.may_touch(self.all[name].principal.user):
            raise AuthError(f"{name} belongs to another user")
        return self.all[name]

    def submit(self, order: m.SubmitJob, principal: Principal, now: float) -> None:
        name, nodes = order.runner.actor.id, order.nodes
        if name in self.all:
            return  # Asked again after a reconnection.
        if not is_job(name):
            raise Refused(f"{name!r} is no id for a new job")
        if len(self.unfinished) >= MAX_UNFINISHED:
            raise Refused(f"{MAX_UNFINISHED:,} jobs are unfinished, which is the limit")
        parent, census = self._clusters.find(principal.cluster), self._clusters.census(now)
        if nodes and not parent.divisible:
            raise Refused(
                f"{title(parent.name)} is not divisible, so a job has no nodes of its own"
            )
        if parent.name != DEFAULT and parent.divisible and not nodes:
            kinds = (census.types[kind] for kind in parent.nodes if kind in census.types)
            fitting = [k.name for k in kinds if could_fit(Account.of_type(k), order.runner.shape)]
            if not fitting:
                raise Refused(f"no type of node in {title(parent.name)} fits {order.runner.shape}")
            nodes = {max(fitting, key=lambda kind: parent.limit(kind) > 0): 1}
        if obstacle := self._obstacle(nodes, parent, census):
            raise Refused(obstacle)
        serial = next(reversed(self.all.values())).serial + 1 if self.all else 0
        job = records.Job(serial, principal, order.command, nodes, order.submitted_at, order.runner)
        self.add(name, job)

    def _limit(self, parent: VirtualCluster, kind: str, census: Census) -> int:
        if parent.name != DEFAULT:
            return min(parent.limit(kind), census.capacity(kind) - self._others(parent, kind))
        return census.capacity(kind) - self._clusters.promised(kind)

    def _others(self, parent: VirtualCluster, kind: str) -> int:
        return self._clusters.promised(kind) - parent.guarantee(kind)

    def _obstacle(
        self, nodes: dict[str, int], parent: VirtualCluster, census: Census
    ) -> str | None:
        for kind, count in nodes.items():
            if kind not in census.types:
                return f"there is no node type {kind!r}: {nearest(kind, census.types)}"
            if count > (most := max(0, self._limit(parent, kind, census))):
                return f"{title(parent.name)} can give a job at most {most} {kind}, not {count}"
        return None

    def stop(self, name: str, reason: str, now: float) -> None:
        job = self.all[name]
        if job.state is JobState.WAITING:
            self._finish(name, JobState.STOPPED, reason, now)
        elif job.state is JobState.RUNNING:
            job.state, job.reason = JobState.STOPPING, reason
            self.changed.add(name)

    def exited(self, name: str, code: int, reason: str, now: float) -> None:
        if job := self.unfinished.get(name):
            job.exit_code = code
            self._finish(name, JobState.FAILED if code else JobState.SUCCEEDED, reason, now)

    def abort(self, name: str, reason: str, now: float) -> None:
        self._finish(name, JobState.STOPPED, reason, now)

    def _finish(self, name: str, state: JobState, reason: str, now: float) -> None:
        job = self.unfinished.pop(name)
        if job.state is JobState.STOPPING:
            state, reason = JobState.STOPPED, job.reason
        job.state, job.reason, job.runner = state, reason, None
        self.changed.add(name)
        self._kill_at.pop(name, None)
        if actor := self._actors.all.get(name):
            self._actors.finish(actor, reason, now)
        self._disband(name, job, now)
        self.wake_at = now
        self._finished.append(name)
        if len(self._finished) > MAX_FINISHED:
            del self.all[oldest := self._finished.popleft()]
            self.changed.add(oldest)
            self.logs.drop(oldest)

    # Decisions

    def decide(self, now: float) -> None:
        self._holdups, self.wake_at = {}, NEVER
        census = None
        first_waiting: dict[tuple[str, str], str] = {}  # By parent and type.
        for name, job in list(self.unfinished.items()):
            parent, maker = job.principal.cluster, job.principal.scope or ""
            if is_job(maker) and maker not in self.unfinished:
                self.abort(name, f"{maker}, which submitted it, has ended", now)
            elif job.runner is None:
                self._tend(name, job, now)
            elif parent not in self._fleet.clusters:
                self.abort(name, f"{title(parent)} has been removed", now)
            elif not job.nodes:
                self._start(name, job, parent, now)
            elif not self._actors.membership.recovering:
                census = census or self._clusters.census(now)
                queues = [(parent, kind) for kind in job.nodes]
                if obstacle := self._obstacle(job.nodes, self._fleet.clusters[parent], census):
                    self._holdups[name] = obstacle  # It steps aside until the limits change.
                    self._disband(name, job, now)
                    continue
                ahead = next((first_waiting[q] for q in queues if q in first_waiting), None)
                holdup = self._gather(name, job, ahead, census, now)
                if holdup is not None:
                    self._holdups[name] = holdup
                    first_waiting = dict.fromkeys(queues, name) | first_waiting

    def _gather(
        self, name: str, job: records.Job, ahead: str | None, census: Census, now: float
    ) -> str | None:
        own, parent = _own_cluster(name, job), self._fleet.clusters[job.principal.cluster]
        if own not in self._fleet.clusters:
            if holdup := f"it is behind {ahead}" if ahead else self._no_room(job, parent, census):
                return holdup
            quotas = {kind: (count, count) for kind, count in job.nodes.items()}
            self._clusters.put(VirtualCluster(own, quotas, parent.name, job=name))
        for kind, count in job.nodes.items():
            if sum(n.state is NodeState.READY for n in census.own[own, kind]) < count:
                supplies = self._scaler.supplies.get(own, ())
                notes = (note for s in supplies for note in autoscaler.notes(s, now, limits=False))
                return "; ".join([f"it is getting its {count} {kind}", *notes])
        self._start(name, job, own, now)
        return None

    def _no_room(self, job: records.Job, parent: VirtualCluster, census: Census) -> str | None:
        for kind, count in job.nodes.items():
            limit, siblings = self._limit(parent, kind, census), self._fleet.children(parent.name)
            taken = sum(other.guarantee(kind) for other in siblings if other.job)
            if count + taken > limit:
                return (
                    f"it needs {count} {kind}, and other jobs have {taken} of the "
                    f"{limit} that {title(parent.name)} can give"
                )
            # Beyond guarantees, jobs gather one at a time, so that no two hold a part each.
            for other in (
                self._fleet.clusters.values() if count + taken > parent.guarantee(kind) else ()
            ):
                if other.job and kind in other.nodes and self.all[other.job].runner:
                    return f"it is behind {other.job}"
        return None

    def _disband(self, name: str, job: records.Job, now: float) -> None:
        if (own := _own_cluster(name, job)) in self._fleet.clusters:
            self._clusters.remove(own, f"{name} has given up its nodes", now)

    def _start(self, name: str, job: records.Job, cluster: str, now: float) -> None:
        assert job.runner is not None
        self._actors.create(name, job.principal._replace(cluster=cluster), job.runner, now)
        job.runner = None
        self.changed.add(name)

    def _tend(self, name: str, job: records.Job, now: float) -> None:
        actor = self._actors.all.get(name)
        if actor is None:
            reason = self._actors.epitaph(name).reason.partition("has ended: ")[2]
            self._finish(name, JobState.FAILED, reason or self._actors.epitaph(name).reason, now)
        elif job.state is JobState.WAITING and actor.home is not None:
            job.state = JobState.RUNNING
            self.changed.add(name)
        elif job.state is JobState.STOPPING:
            if now >= (kill_at := self._kill_at.setdefault(name, now + m.STOP_GRACE_S)):
                self.exited(name, 128 + signal.SIGKILL, job.reason, now)
            self.wake_at = min(self.wake_at, kill_at)

    def describe(self, name: str, now: float) -> status.Job:
        job, actor = self.all[name], self._actors.all.get(name)
        reason = self._holdups.get(name) or job.reason
        if actor and actor.request:
            scheduler = self._actors.scheduler
            notes = scheduler.explain(actor.request), self._scaler.explain(actor.request, now)
            reason = "; ".join(filter(None, notes))
        return status.Job(
            id=name,
            user=job.principal.user,
            command=job.command,
            virtual_cluster=job.principal.cluster or None,
            nodes=job.nodes,
            state=job.state,
            reason=reason,
            exit_code=job.exit_code,
            submitted_at=job.submitted_at,
            node=actor.home.node if actor and actor.home else None,
        )


def _own_cluster(name: str, job: records.Job) -> str:
    return f"{job.principal.cluster}/{name}".lstrip("/")
