"""Telling nodes what a pass has decided: the leases to grant, and those to end."""

from ebbtide.head.membership import Membership
from ebbtide.head.owners import Owners
from ebbtide.model import messages as m
from ebbtide.scheduling.scheduler import Grant, Scheduler


class Proposals:
    def __init__(self, scheduler: Scheduler, membership: Membership, owners: Owners) -> None:
        self._scheduler = scheduler
        self._membership = membership
        self._owners = owners
        self._recalls: dict[str, m.Recall] = {}  # As each node last heard them.

    def rejoined(self, node: str) -> None:
        self._recalls.pop(node, None)

    def propose(self, grants: list[Grant]) -> None:
        proposals: dict[str, list[m.Proposal]] = {}
        for request, leases in grants:
            for lease in leases:
                proposal = lease.as_proposal()
                proposal.lineage = request.lineage
                proposal.token = self._owners.roots[request.root].task_token
                proposals.setdefault(lease.node, []).append(proposal)
        for node, batch in proposals.items():
            self._membership.tell(node, m.Propose(batch))

    def recall(self) -> None:
        tenure = self._scheduler.tenure
        recalls = {
            node: m.Recall(sorted(leases), sorted(leases & tenure.preempted), tenure.notice_s)
            for node, leases in self._scheduler.recalls.items()
        }
        for node in sorted(self._recalls.keys() | recalls.keys()):
            if node in self._membership.sessions and recalls.get(node) != self._recalls.get(node):
                self._membership.tell(node, recalls.get(node) or m.Recall([]))
        self._recalls = recalls
