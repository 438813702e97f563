"""The clients that are connected to a node: what they may send, and what is freed when they go."""

from typing import Any

from ebbtide.model import messages as m
from ebbtide.model.machine import Close, Peer, ProtocolError, Send
from ebbtide.model.shape import root_of
from ebbtide.node.cache import Cache
from ebbtide.node.door import Door
from ebbtide.node.host import Caller
from ebbtide.node.lane import Lane
from ebbtide.node.leases import Leases
from ebbtide.node.pool import Pool
from ebbtide.node.port import Port
from ebbtide.node.records import Owner
from ebbtide.node.uploads import Uploads


class Clients:
    def __init__(
        self, leases: Leases, pool: Pool, door: Door, uploads: Uploads, memory: int
    ) -> None:
        self.by_peer: dict[Peer, Owner] = {}
        self._leases = leases
        self._owners = leases.owners
        self._pool = pool
        self._commands = pool.commands
        self._door = door
        self._uploads = uploads
        self._cache = Cache(memory, pool)

    def hear(self, peer: Peer, message: m.Message, now: float) -> None:
        owner = self.by_peer.get(peer)
        if type(message) is m.Calls and owner is not None:
            if port := self._port(owner, message.shape_id, message.calls):
                port.accept(message.calls)
        elif type(message) is m.Attach:
            self._attach(peer, message, now)
        elif owner is None or owner.attach is None:
            raise ProtocolError(f"{type(message).__name__} before Attach")
        elif type(message) is m.Lend:
            worker = self._pool.workers.get(owner.attach.worker or "")
            if worker is not None and worker.outfit.root == root_of(owner.id):
                self._leases.loans.stated(worker, owner, message)
        elif type(message) is m.Value:
            self.stored(peer, message.key, message.data, len(message.data or b""))
        elif type(message) is m.Forget:
            self._cache.forget(owner, message.keys)
        elif type(message) is m.Open:
            host = self._leases.hosts.get(message.lease)
            if host is not None and message.shape_id not in owner.ports:
                if not self._door.principals[peer].may_touch(host.user):
                    raise ProtocolError("a client asked for another user's actor")
                host.open(owner, message.shape_id)
                self._leases.stirred[host] = None
        elif type(message) is m.Cancel:
            if port := self._port(owner, message.shape_id, message.calls):
                port.cancel(message.calls, message.kill)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _port(self, owner: Owner, shape_id: int, calls: list[m.Call] | list[int]) -> Port | None:
        """The port for these calls. If it has closed, they go straight back."""
        port = owner.ports.get(shape_id)
        if port is not None:
            self._stir(port)
        elif owner.peer is not None and owner.goodbye_at is None:
            ids = [call if isinstance(call, int) else call.id for call in calls]
            self._commands.append(Send(owner.peer, m.Report(shape_id, [], ids, 0, 0, None)))
        return port

    def _stir(self, port: Any) -> None:
        if type(port) is Caller:
            port.host.stirred[port] = None
            port = port.host
        self._leases.stirred[port] = None

    def stored(self, peer: Peer, key: int, data: object, size: int) -> None:
        if owner := self.by_peer.get(peer):
            self._cache.store(owner, key, data, size)
            self._unpark(owner)

    def unpacked(self, digest: str) -> None:
        environments = [owner.attach.environment for owner in self._owners.values() if owner.attach]
        environments += (w.environment for w in self._pool.workers.values() if w.environment)
        self._uploads.unpacked(digest, {found.upload for found in environments})
        for owner in self._owners.values():
            if not owner.ready and owner.attach is not None:
                owner.ready = self._uploads.ready(owner.attach.environment.upload)
                self._unpark(owner)

    def _unpark(self, owner: Owner) -> None:
        for port in owner.ports.values():
            if port.parked:
                port.unpark()
                self._stir(port)

    def _attach(self, peer: Peer, attach: m.Attach, now: float) -> None:
        principal, earlier = self._door.principals.get(peer), self.by_peer.get(peer)
        if (
            not principal
            or principal.scope != root_of(attach.client)
            or (earlier and earlier.id != attach.client)
        ):
            raise ProtocolError("a client's pass is for another client")
        owner = self._owners.get(attach.client)
        if owner is not None and owner.peer not in (None, peer):
            self.drop(owner, now)  # It has given up on its old connection, and on the calls there.
        owner = self._owners.setdefault(attach.client, Owner(attach.client))
        if owner.peer is None and self._leases.tally is not None:
            self._commands.append(Send(peer, m.Leaving()))
        owner.peer, owner.attach = peer, attach
        owner.ready = self._uploads.ready(attach.environment.upload)
        self.by_peer[peer] = owner
        for port in owner.ports.values():
            self._stir(port)
            for slot in port.slots if isinstance(port, Lane) else ():
                slot.idle_since = now

    # Going

    def disconnected(self, peer: Peer, now: float) -> None:
        if peer in self.by_peer:
            self.drop(self.by_peer[peer], now)
        self._door.principals.pop(peer, None)

    def revoke(self, tokens: list[str], now: float) -> None:
        self._door.revoked = set(tokens)
        for peer in [p for p, who in self._door.principals.items() if who.token in tokens]:
            self._commands.append(Close(peer))
            self.disconnected(peer, now)

    def gone(self, name: str, now: float) -> None:
        for owner in [o for o in self._owners.values() if name in (o.id, root_of(o.id))]:
            self.drop(owner, now)
        for worker in [worker for worker in self._pool.idle if worker.outfit.root == name]:
            self._pool.kill(worker)

    def drop(self, owner: Owner, now: float) -> None:
        del self._owners[owner.id]
        if owner.peer is not None:
            del self.by_peer[owner.peer], self._door.principals[owner.peer]
            self._commands.append(Close(owner.peer))
        owner.peer = None
        for port in owner.ports.values():
            if isinstance(port, Caller):
                port.host.hang_up(port)
            elif isinstance(port, Lane):
                self._leases.abandon(port, now)
        loans = self._leases.loans
        for worker in [w for w, loan in loans.by_worker.items() if loan.borrower is owner]:
            loans.forget(worker)
        self._cache.forget(owner, None)
