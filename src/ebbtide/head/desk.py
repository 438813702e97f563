"""Clients' questions and orders: who may give each, and the answer."""

from collections.abc import Callable
from typing import Any

from ebbtide.head.actors import Actors
from ebbtide.head.groups import Groups
from ebbtide.head.keyring import Keyring
from ebbtide.head.owners import Owner
from ebbtide.head.reports import Reports
from ebbtide.head.residents import Residents
from ebbtide.head.settings import HeadSettings
from ebbtide.head.uploads import Uploads
from ebbtide.model import messages as m
from ebbtide.model.errors import AuthError, NotFound, Refused
from ebbtide.model.nodes import NodeState, check_limits
from ebbtide.model.status import DrainReport
from ebbtide.scaling.fleet import Fleet, Member

# These are answered after the next pass, so that they reflect all that was said before them.
QUERIES = (m.GetStatus, m.WhyShape, m.WhyNode, m.WhyResident)
_FOR_ADMINS = (m.DrainNode, m.SetLimits, m.CreateToken, m.ListTokens, m.RevokeToken)
_LATER = object()  # In place of an answer that is not known yet.


class Desk:
    def __init__(
        self,
        settings: HeadSettings,
        fleet: Fleet,
        actors: Actors,
        groups: Groups,
        keyring: Keyring,
        uploads: Uploads,
        revoke: Callable[[str, float], None],
    ) -> None:
        self.reports = Reports(fleet, actors, groups)
        self.awaiting_minimum: list[tuple[str, int]] = []
        self._settings = settings
        self._fleet = fleet
        self._actors = actors
        self._groups = groups
        self._keyring = keyring
        self._uploads = uploads
        self._revoke = revoke
        self._owners = actors.owners

    def kind_of(self, name: str) -> Residents[Any]:
        return self._groups if name.startswith("group-") else self._actors

    def resident_of(self, owner: str) -> tuple[Residents[Any], Any]:
        name = owner.rpartition("/")[2]
        residents = self.kind_of(name)
        return residents, residents.all.get(name)

    def answer(self, owner: Owner, question: m.Question, now: float) -> None:
        try:
            self._authorise(owner, question)
            value = self._consider(owner, question, now)
        except (Refused, AuthError) as error:
            self._owners.tell(
                owner.id, m.Answer(question.id, None, str(error), type(error).__name__)
            )
        else:
            if value is not _LATER:
                self._owners.tell(owner.id, m.Answer(question.id, value))

    def _authorise(self, owner: Owner, question: m.Question) -> None:
        principal = owner.principal
        if isinstance(question, QUERIES):
            return
        if principal.role == "read-only" or (
            isinstance(question, _FOR_ADMINS) and principal.role != "admin"
        ):
            needed = "an admin" if isinstance(question, _FOR_ADMINS) else "a user"
            raise AuthError(
                f"this needs {needed} token, and {principal.user!r} is {principal.role}"
            )
        match question:
            case m.CreateActor():
                touched = [_checked_id(question.actor.id, "actor"), question.shape.group or ""]
            case m.CreateGroup():
                touched = [_checked_id(question.group, "group")]
            case m.KillActor(_, name) | m.ResizeGroup(_, name) | m.RemoveGroup(_, name):
                touched = [name]
            case _:
                touched = []
        for name in touched:
            if self.kind_of(name).belongs_to_another(name, principal):
                raise AuthError(f"{name} belongs to another user")

    def _consider(self, owner: Owner, question: m.Question, now: float) -> object:
        actors, groups = self._actors, self._groups
        match question:
            case m.CreateGroup():
                groups.create(owner.id, question, self._patience(question.fit_timeout_s), now)
            case m.RemoveGroup(_, name) if name in groups.all:
                groups.end(groups.all[name], f"{name} has been removed", now)
            case m.CreateActor():
                actors.create(owner.id, question, self._patience(question.fit_timeout_s), now)
            case m.KillActor(_, name) if name in actors.all:
                actors.finish(actors.all[name], "it was killed", now)
            case m.FindActor(_, name):
                return actors.named(name, owner.principal).info
            case m.ResizeGroup(_, name, bundles):
                groups.resize(groups.find(name), bundles, now)
            case m.HasUpload(_, digest):
                return self._uploads.has(digest)
            case m.AddUpload(_, digest, archive):
                in_use = {user.upload for user in (*self._owners.values(), *actors.all.values())}  # type: ignore[attr-defined]
                self._uploads.add(digest, archive, in_use)
            case m.AwaitMinimum():
                self.awaiting_minimum.append((owner.id, question.id))
                return _LATER
            case _ if isinstance(question, QUERIES):
                return self._query(owner, question, now)
            case _:
                return self._administer(owner, question, now)
        return None

    def _query(self, owner: Owner, question: m.Question, now: float) -> object:
        match question:
            case m.WhyShape(_, shape_id):
                request = self._actors.scheduler.requests.get((owner.id, shape_id))
                return request and self.reports.why_waiting(request, now)
            case m.WhyNode(_, node):
                return self.reports.why_here(self._member(node), now)
            case m.WhyResident(_, name):
                return self.reports.why_resident(self.kind_of(name), name, now)
        return self.reports.summary(sum("/" not in name for name in self._owners) - 1, now)

    def _administer(self, owner: Owner, question: m.Question, now: float) -> object:
        match question:
            case m.SetLimits(_, name, minimum, maximum):
                check_limits(minimum, maximum)
                if (pool := self._fleet.pools.get(name)) is None:
                    raise NotFound(f"there is no node type {name!r}")
                pool.limits = minimum, maximum
            case m.DrainNode(_, node, deadline_s, again):
                member = self._fleet.members.get(node)
                if member is None or member.state is NodeState.STOPPING:
                    if again:  # It left while the client was away, and its figures with it.
                        return DrainReport(node, 0.0, 0, 0, 0, 0)
                    raise NotFound(f"there is no node {node!r}")
                owner.drains.setdefault(node, []).append(question.id)
                self._actors.membership.drain(member, deadline_s, "a drain was asked for", now)
                self._actors.try_again(node)
                return _LATER
            case m.CreateToken(_, token, role, verifier):
                self._keyring.add(token, role, verifier)
                return self._keyring.pin
            case m.ListTokens():
                return self._keyring.listing()
            case m.RevokeToken(_, name):
                if name == owner.principal.user:
                    raise Refused("a token cannot revoke itself; use another admin token")
                self._revoke(self._keyring.revoke(name), now)
        return None

    def _patience(self, fit_timeout_s: float | None) -> float:
        return self._settings.fit_timeout if fit_timeout_s is None else fit_timeout_s

    def _member(self, node: str) -> Member:
        if node not in self._fleet.members:
            raise NotFound(f"there is no node {node!r}")
        return self._fleet.members[node]


def _checked_id(name: str, kind: str) -> str:
    prefix, _, rest = name.partition("-")
    if prefix != kind or not (rest.isascii() and rest.isalnum() and len(rest) <= 32):
        raise Refused(f"{name!r} is no id for a new {kind}")
    return name
