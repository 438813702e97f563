"""A node's side of a drain: take no new lease, hand queued calls back, let running ones finish.

Actors and bundles are the head's to move. The node is empty once each client has confirmed a
goodbye. A drain that is not final ends with the node serving again, perhaps another cluster.
"""

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Send
from ebbtide.model.nodes import notice_s
from ebbtide.node.clients import Clients
from ebbtide.node.leases import Leases
from ebbtide.node.pool import Pool
from ebbtide.node.records import PostDraining
from ebbtide.node.uploads import Uploads

# How long a drained node waits for a stuck client to confirm its results.
GOODBYE_GRACE_S = 300.0
# The same once a drain's deadline has passed.
LAST_WORDS_S = 1.0


class Drain:
    def __init__(self, leases: Leases, clients: Clients, pool: Pool, uploads: Uploads) -> None:
        self.final = False  # It cannot be called off.
        self.term = 0
        self.deadline = self.expires_at = self.wake_at = NEVER
        self.resume: m.Serve | None = None  # To carry out as soon as that is safe.
        self._leases = leases
        self._clients = clients
        self._pool = pool
        self._commands = pool.commands
        self._uploads = uploads
        self._cause = ""  # For the errors of calls that are cut off.
        self._notice_at = NEVER

    def limit_time(self, left_s: float, now: float) -> None:
        self.expires_at = now + left_s
        self._notice_at = self.wake_at = self.expires_at - notice_s(left_s)

    def begin(self, deadline_s: float | None, now: float, final: bool = True) -> None:
        if final:
            self.final, self.resume, self._leases.changed = True, None, True
        if deadline_s is not None:
            self.deadline = min(self.deadline, now + deadline_s)
            self.wake_at = now
        if self._leases.tally is None:
            self._commands.append(PostDraining(True))
            self._commands += (Send(peer, m.Leaving()) for peer in self._clients.by_peer)
            self._leases.close()

    def ordered(self, order: m.Drain, now: float) -> None:
        self.term, self.resume, self._leases.changed = order.term, None, True
        self.begin(order.deadline_s, now, order.final)

    def told_to_serve(self, order: m.Serve, now: float) -> None:
        if self.final or order.term <= self.term:
            return
        if self._changes_hands(order):
            self._cause = f": {order.reason}"
            self.begin(order.deadline_s, now, final=False)
        self.resume = order

    def _changes_hands(self, order: m.Serve) -> bool:
        account = self._leases.account
        return order.cluster != account.cluster or order.on_loan > account.on_loan

    # Decisions

    def enforce_deadlines(self, now: float) -> None:
        if now >= self._notice_at:
            self._notice_at = NEVER
            self.begin(max(0.0, self.expires_at - now - LAST_WORDS_S), now)
        self.wake_at = self._notice_at
        if now < self.deadline:
            self.wake_at = min(self.wake_at, self.deadline)
        else:
            cause = f"node {self._pool.node} reached the deadline of its drain{self._cause}"
            self._leases.end_all(cause)

    def say_goodbyes(self, now: float) -> bool:
        """True once the node is empty."""
        if self._leases.ledger.leases or self._leases.lanes:
            return False
        for peer, owner in list(self._clients.by_peer.items()):
            if owner.goodbye_at is None:
                owner.goodbye_at = now
                self._commands.append(Send(peer, m.Goodbye(self.term)))
            last_words_at = max(owner.goodbye_at, self.deadline) + LAST_WORDS_S
            expires_at = min(owner.goodbye_at + GOODBYE_GRACE_S, last_words_at)
            if now >= expires_at:
                self._clients.drop(owner, now)
            else:
                self.wake_at = min(self.wake_at, expires_at)
        return not self._leases.owners

    def serve_again(self, order: m.Serve) -> None:
        leases = self._leases
        # A client that has had a goodbye will take back its calls, so none of them may start.
        if not all(owner.goodbye_at is None for owner in leases.owners.values()):
            return
        if self._changes_hands(order):  # Nothing of the old cluster may be left.
            if leases.ledger.leases or leases.lanes or leases.owners:
                return
            for worker in self._pool.workers.values():
                self._pool.kill(worker)
            if self._pool.workers:
                return
            self._uploads.clear()
        self.term, self.resume, self.deadline, self._cause = order.term, None, NEVER, ""
        self._commands.append(PostDraining(False))
        leases.open(order.cluster, order.on_loan)
