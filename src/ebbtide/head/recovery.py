"""Saving what cannot be rebuilt, starting from it, and squaring it with what nodes report.

A head that has restarted is in the same position as one whose connections have all just broken,
so one path serves both: each node rejoins, says all that it holds, and is believed.
"""

from ebbtide.head import records
from ebbtide.head.actors import Actor
from ebbtide.head.desk import Parts
from ebbtide.head.groups import Group
from ebbtide.head.membership import Session
from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal, Role
from ebbtide.model.nodes import NodeType
from ebbtide.scaling.fleet import Member, Pool
from ebbtide.scheduling.account import Lease

# Clients must first notice that the head has changed, so they get longer than after a broken link.
RETURN_AFTER_RESTART = 3


class Recovery:
    def __init__(self, cluster: records.Cluster, parts: Parts) -> None:
        self._cluster = cluster
        self._fleet = parts.fleet
        self._actors = parts.actors
        self._groups = parts.groups
        self._clusters = parts.clusters
        self._jobs = parts.jobs
        self._keyring = parts.keyring
        self._uploads = parts.uploads
        self._scheduler = parts.actors.scheduler
        self._membership = parts.actors.membership
        self._with_recipe: set[str] = set()

    # Saving

    def changes(self, now: float) -> list[records.Change]:
        changes: list[records.Change] = []
        if self._fleet.count != self._cluster.nodes:
            self._cluster.nodes = self._fleet.count
            changes.append(("cluster", "", self._cluster))
        for name in sorted(self._fleet.changed):
            member = self._fleet.members.get(name)
            changes.append(("node", name, member and _node_record(member, now)))
        for name in sorted(self._actors.changed):
            actor = self._actors.all.get(name)
            changes.append(("actor", name, actor and self._actor_record(actor)))
            recipe = actor.recipe if actor else None
            if (recipe is not None) != (name in self._with_recipe):
                self._with_recipe ^= {name}
                changes.append(("recipe", name, recipe))
        for name in sorted(self._groups.changed):
            group = self._groups.all.get(name)
            changes.append(("group", name, group and self._group_record(group)))
        changes += (("token", n, self._keyring.tokens[n]) for n in self._keyring.changed)
        changes += (("upload", n, self._uploads.archives.get(n)) for n in self._uploads.changed)
        for name in sorted(self._fleet.changed_types):
            pool = self._fleet.pools.get(name)
            changes.append(("type", name, pool.type if pool and pool.type.standalone else None))
        clusters, jobs = self._fleet.clusters, self._jobs
        changes += (("virtual", n, clusters.get(n)) for n in sorted(self._fleet.changed_clusters))
        changes += (("job", name, jobs.all.get(name)) for name in sorted(jobs.changed))
        for job, offset in sorted(jobs.logs.changed):
            changes.append(("log", f"{job} {offset}", jobs.logs.pages.get(job, {}).get(offset)))
        return changes

    def mark_saved(self) -> None:
        parts = self._fleet, self._actors, self._groups, self._keyring, self._uploads, self._jobs
        for part in (*parts, self._jobs.logs):
            part.changed.clear()
        self._fleet.changed_types.clear()
        self._fleet.changed_clusters.clear()

    def _actor_record(self, actor: Actor) -> records.Actor:
        lost = self._membership.unfenced.get(actor.fence or "")
        return records.Actor(
            *_ownership(actor),
            info=actor.info,
            shape=actor.shape,
            traits=actor.traits,
            upload=actor.upload,
            incarnation=actor.incarnation,
            cause=actor.cause,
            lease=actor.home or actor.next,  # A move that is under way is called off by a restart.
            started=actor.home is not None,
            packed=actor.packed and actor.home is None,
            fence=(actor.fence, lost[1]) if actor.fence and lost else None,
            spared=actor.spared,
        )

    def _group_record(self, group: Group) -> records.Group:
        leaving = [self._scheduler.ledger.leases[n.id] for n in self._groups.leaving(group)]
        return records.Group(
            *_ownership(group),
            group.serial,
            group.strategy,
            group.shapes,
            group.target,
            group.bundles,
            leaving,
        )

    # Starting

    def restore(self, state: records.State, settings: HeadSettings, now: float) -> None:
        self._fleet.count, self._with_recipe = self._cluster.nodes, set(state.recipe)
        for kind in state.type.values():
            self._restore_pool(kind)
        for cluster in sorted(state.virtual.values(), key=lambda cluster: cluster.name):
            self._clusters.put(cluster)
        for name, job in sorted(state.job.items(), key=lambda item: item[1].serial):
            self._jobs.add(name, job)
        for key in sorted(state.log, key=lambda key: int(key.split()[1])):
            self._jobs.logs.append(key.split()[0], int(key.split()[1]), state.log[key])
        for name, node in state.node.items():
            self._restore_node(name, node, now)
        for name, group in sorted(state.group.items(), key=lambda item: item[1].serial):
            self._restore_group(name, group)
        for name, actor in state.actor.items():
            self._restore_actor(name, actor, state.recipe.get(name), settings, now)
        for name in self._scheduler.ledger.accounts:
            self._scheduler.ledger.excuse_debts(name)
        owners = self._actors.owners
        until = now + RETURN_AFTER_RESTART * settings.client_timeout
        for root in owners.roots:
            if root not in self._actors.all and root not in self._groups.all:
                owners.away[root] = until, set()
        self.mark_saved()
        self._actors.changed.update(  # Those whose bundle was on the way out have died just now.
            name
            for name, actor in state.actor.items()
            if actor.lease and actor.lease.id not in self._scheduler.ledger.leases
        )

    def _restore_pool(self, kind: NodeType) -> Pool:
        absent = Pool(kind, (kind.min_nodes, kind.max_nodes), reachable=False)
        return self._fleet.pools.setdefault(kind.name, absent)

    def _restore_node(self, name: str, node: records.Node, now: float) -> None:
        pool = self._restore_pool(node.pool) if node.pool else None
        deadline_at = None if node.deadline_s is None else now + node.deadline_s
        member = Member(
            name,
            name.rsplit("-", 2)[0],
            pool,
            node.state,
            now,
            now,
            node.reason,
            node.info,
            node.token,
            deadline_at,
        )
        self._fleet.members[name], member.probed = member, node.probed
        member.purpose, member.term, member.ordered = node.purpose, node.term, True
        member.cluster, member.heading, member.lender = node.cluster, node.heading, node.lender
        if pool is not None:
            pool.members[name] = member
        self._membership.restore(member, now)

    def _restore_group(self, name: str, record: records.Group) -> None:
        for lease in (*record.bundles.values(), *record.leaving):
            self._scheduler.adopt(lease)
        group = Group(
            id=name,
            root=record.root,
            principal=Principal(record.token, record.role, None, record.shapes[0].cluster),
            fit_timeout_s=record.fit_timeout_s,
            serial=record.serial,
            strategy=record.strategy,
            shapes=record.shapes,
            target=record.target,
            bundles=record.bundles,
        )
        self._groups.add(group)
        self._groups.restored(group, record.leaving)

    def _restore_actor(
        self,
        name: str,
        record: records.Actor,
        recipe: m.Recipe | None,
        settings: HeadSettings,
        now: float,
    ) -> None:
        lease = record.lease
        if lease is not None and (
            lease.within is None or lease.within in self._scheduler.ledger.bundles
        ):
            self._scheduler.adopt(lease)
        if record.fence is not None:
            self._membership.unfenced[record.fence[0]] = (
                now + settings.orphan_timeout,
                record.fence[1],
            )
        actor = Actor(
            id=name,
            root=record.root,
            principal=Principal(record.token, record.role, None, record.shape.cluster),
            fit_timeout_s=record.fit_timeout_s,
            info=record.info,
            shape=record.shape,
            traits=record.traits,
            lineage=(),
            recipe=recipe,
            upload=record.upload,
            incarnation=record.incarnation,
            cause=record.cause,
            home=lease if record.started else None,
            next=None if record.started else lease,
            packed=record.packed,
            spared=record.spared,
            fence=record.fence[0] if record.fence else None,
        )
        self._actors.add(actor)
        self._actors.restored(actor, now)

    # A node that comes back

    def release_unreported(self, session: Session, holdings: m.Holdings, now: float) -> None:
        ours = self._scheduler.ledger.on_node[session.member.id]
        for death in holdings.deaths:
            if death.lease in ours:
                self._actors.hear(death, now)
        for lease in sorted(ours.keys() - {held.lease for held in holdings.leases}, reverse=True):
            if lease in ours:
                self._scheduler.release(lease, now)
        session.seen = holdings.seen

    def adopt_reported(self, session: Session, holdings: m.Holdings, now: float) -> None:
        node, ledger = session.member.id, self._scheduler.ledger
        for held in sorted(holdings.leases, key=lambda held: held.lease):
            lease = Lease.of(held, node)
            known = ledger.leases.get(lease.id)
            if known is None:
                self._scheduler.adopt(lease)
            elif known.node == node and known != lease:
                self._groups.resized_by_node(
                    self._scheduler.amend(lease.id, lease.shape, lease.cards), now
                )
        ledger.excuse_debts(node)
        for lease in list(ledger.on_node[node].values()):
            wanted = lease.id in self._actors.by_lease or lease.id in self._groups.by_lease
            if lease.shape.kind != "task" and not wanted:
                self._membership.end(lease, f"the head no longer has a use for {lease.owner}")
        self._actors.resynchronise(node, holdings, now)
        self._membership.repeat_drain(session.member, now)


def _ownership(resident: Actor | Group) -> tuple[str, str, Role, float]:
    return resident.root, resident.principal.token, resident.principal.role, resident.fit_timeout_s


def _node_record(member: Member, now: float) -> records.Node:
    left = member.deadline_s(now)
    kind = member.pool.type if member.pool else None
    return records.Node(
        member.state,
        member.reason,
        kind,
        member.info,
        member.token,
        left,
        member.probed,
        member.purpose,
        member.term,
        member.cluster,
        member.heading,
        member.lender,
    )
