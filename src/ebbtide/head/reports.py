"""The head's state in words and figures, for people."""

from ebbtide.head.membership import Membership
from ebbtide.model import status
from ebbtide.model.nodes import NodeState
from ebbtide.model.resources import to_public
from ebbtide.scaling import autoscaler
from ebbtide.scaling.fleet import Fleet, Member
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler


class Reports:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, membership: Membership) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._membership = membership

    def summary(self, clients: int, now: float) -> status.Status:
        scheduler = self._scheduler
        return status.Status(
            nodes=[self._node(member) for member in self._fleet.members.values()],
            managers=[
                status.Manager(p.manager, p.minimum, p.maximum, len(p.members), p.error)
                for p in self._fleet.pools.values()
            ],
            waiting=[
                status.Waiting(
                    client=request.owner,
                    needs=str(request.shape),
                    count=scheduler.missing(request),
                    seconds=now - request.oldest_at,
                    reason=self.why_waiting(request, now),
                )
                for request in (*scheduler.waiting.values(), *scheduler.infeasible.values())
            ],
            events=list(self._fleet.events),
            clients=clients,
        )

    def why_waiting(self, request: Request, now: float) -> str:
        reason = self._scheduler.explain(request)
        if request.key in self._scheduler.waiting:
            scaling = autoscaler.explain(self._fleet, request, now)
            return f"{reason}; {scaling}" if scaling else reason
        return reason

    def why_here(self, member: Member, now: float) -> str:
        """Why the node has not left."""
        pool, waited = member.pool, now - member.since
        if member.state is NodeState.BOOTING:
            return f"{member.id} has been booting for {waited:.1f} s because {member.reason}"
        if member.state is NodeState.STOPPING:
            return f"{member.id} is waiting for its provider to confirm that it has stopped"
        leases = len(self._scheduler.ledger.accounts[member.id].leases)
        if member.state is NodeState.DRAINING:
            running = self._membership.sessions[member.id].tally.running
            rest = f"{running} still running" if running else "a client has yet to confirm results"
            return f"{member.id} has been draining for {waited:.1f} s ({member.reason}): {rest}"
        if leases:
            return f"{member.id} is in use, with {leases} lease{'s' * (leases > 1)}"
        if pool is None:
            return f"{member.id} is idle; it was started by hand, so it stays until it is drained"
        if len(pool.having(NodeState.BOOTING, NodeState.READY)) <= pool.minimum:
            return f"{member.id} is idle, and kept because the minimum is {pool.minimum}"
        left = max(0.0, member.needed_at + pool.idle_timeout_s - now)
        return f"{member.id} is idle, and will be stopped in {left:.1f} s"

    def _node(self, member: Member) -> status.Node:
        offer = member.info or (member.pool.type if member.pool else None)
        assert offer is not None, member
        account = self._scheduler.ledger.accounts.get(member.id)
        session = self._membership.sessions.get(member.id)
        return status.Node(
            id=member.id,
            type=member.pool.type.name if member.pool else member.info.type if member.info else "",
            state=member.state,
            total=to_public(offer.total),
            free=to_public(account.free if account else dict.fromkeys(offer.total, 0)),
            labels=offer.labels,
            pid=member.info.pid if member.info else None,
            manager=session.manager if session else member.pool.manager if member.pool else None,
        )
