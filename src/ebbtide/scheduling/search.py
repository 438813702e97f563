"""Which nodes a decision looks at. In a small cluster that is all of them."""

import heapq
import itertools
from collections.abc import Callable, Collection, Iterable

from ebbtide.model.resources import GPU, Needs
from ebbtide.model.shape import Shape, has_label
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.ledger import Ledger
from ebbtide.scheduling.mix import Labels, Mix

FEW = 4  # Up to this many nodes are quicker to look at than to look up.
SAMPLE = 32  # Of a larger cluster, for a group, a claim or a reason.
MAX_WIDTH = 512  # How many nodes in unlike states are scored for one lease,
PLAIN_WIDTH = 32  # or this many if they have no GPU.
# Scoring is rationed, so that a flood of requests takes the tightest fit rather than its time.
SCORES_PER_S = 20_000
MAX_SCORES_AT_ONCE = 2048


class Search:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._ration, self._rationed_at = float(MAX_SCORES_AT_ONCE), 0.0
        self.bundles: dict[str, list[Account]] = {}  # Where each group's work can go now.
        self.mix = Mix(self._part_with)
        self.choose = placement.choose

    def _part_with(self, labels: Labels) -> float:
        theirs = everyone = 0
        for alike in self._ledger.kinds.values():
            sample = next(iter(alike))
            everyone += (gpus := len(alike) * sample.total.get(GPU, 0))
            theirs += gpus * all(has_label(sample.labels, *label) for label in labels)
        return theirs / (everyone or 1)

    def replenish(self, now: float) -> None:
        earned, self._rationed_at = SCORES_PER_S * (now - self._rationed_at), now
        self._ration = min(MAX_SCORES_AT_ONCE, self._ration + max(0.0, earned))

    def places(self, shape: Shape) -> Collection[Account]:
        """All that are open to it in principle."""
        if shape.group is not None:
            return self.bundles.get(shape.group, ())
        return self._ledger.by_cluster.get(shape.cluster, ())

    def best(
        self,
        shape: Shape,
        root: str,
        rooms: placement.Rooms,
        allowed: Callable[[Account], bool] | None = None,
    ) -> tuple[Account, Needs] | None:
        """The place for one more lease, and the cards to take there."""
        places = self.places(shape)
        if shape.group is None and len(places) > FEW:
            fitting = self._named(shape, places)
            fitting = [a for a in fitting if placement.refusal(a, shape, rooms.get(a)) is None]
            fitting = list(filter(allowed, fitting))
            if shape.node is None:
                fitting += self._shortlist(shape, rooms, allowed)
        else:
            fitting = [
                a for a in filter(allowed, places) if not placement.refusal(a, shape, rooms.get(a))
            ]
        return self.choose(fitting, shape, root, rooms, self.mix)

    def _named(self, shape: Shape, places: Collection[Account]) -> list[Account]:
        """Those that it names, and those whose room is a loan, which the index does not see."""
        named = self._ledger.accounts.get(shape.node or shape.near or "")
        lending = self._ledger.lending if shape.depth or shape.kind == "actor" else ()
        return [a for a in (named, *itertools.islice(lending, 4 * SAMPLE)) if a in places and a]

    def _shortlist(
        self, shape: Shape, rooms: placement.Rooms, allowed: Callable[[Account], bool] | None
    ) -> list[Account]:
        index, apart = self._ledger.by_cluster[shape.cluster], placement.keeps_apart(shape)
        width, found = max(1, int(self._ration) // 4), []
        for nodes, main in index.tiers(shape, together=shape.placement == "spread"):
            if apart:
                width, order = max(width, FEW), index.in_turn(nodes)
            else:
                order = index.tightest_first(
                    nodes, main, rooms if width > 1 and not allowed else None
                )
            for account in filter(allowed, order):
                if placement.refusal(account, shape, rooms.get(account)) is None:
                    found.append(account)
                    most = MAX_WIDTH if apart or account.build.cards else PLAIN_WIDTH
                    if len(found) >= min(width, most):
                        break
            if found:
                self._ration -= len(found) - 1
                break
        return found

    def around(self, gang: gangs.Gang) -> list[Account]:
        """Enough nodes to place a group on, if it can be placed."""
        places = self.places(gang.shapes[0])
        if len(places) <= SAMPLE:
            return list(places)
        index, most = self._ledger.by_cluster[gang.shapes[0].cluster], SAMPLE + len(gang.shapes)
        names = (*gang.anchors, *(shape.node for shape in gang.shapes))
        found = [self._ledger.accounts.get(name or "") for name in names]
        for shape in (gangs.whole(gang.shapes), *set(gang.shapes)):
            for nodes, main in index.tiers(shape):
                seeming = index.tightest_first(nodes, main, None)
                fitting = (a for a in seeming if placement.refusal(a, shape) is None)
                found += itertools.islice(fitting, most)
        return [account for account in dict.fromkeys(found) if account and account in places]

    def sample(self, shapes: Collection[Shape], first: Iterable[Account] = ()) -> list[Account]:
        """Some of the nodes that are large enough, full or not: these, and then others in turn."""
        shape = next(iter(shapes))
        places = self.places(shape)
        if shape.group is not None or len(places) <= SAMPLE:
            return list(places)
        index = self._ledger.by_cluster[shape.cluster]
        found = [a for a in (*self._named(shape, places), *first) if a in places]
        for each in set(shapes):
            large = index.where(lambda account, each=each: placement.large_enough(account, each))  # type: ignore[misc]
            found += itertools.islice(
                index.in_turn(large, cursor="sample"), SAMPLE // 2 + len(shapes)
            )
        return list(dict.fromkeys(found))

    def likeliest_to_yield(self, cluster: str) -> list[Account]:
        """A few nodes of those who hold the most at the lowest priority."""
        holders = (leases for leases in self._ledger.yielding.values())
        own = (leases for leases in holders if next(iter(leases.values())).shape.cluster == cluster)
        weakest = heapq.nsmallest(
            FEW, own, key=lambda leases: (next(iter(leases.values())).shape.priority, -len(leases))
        )
        newest = (n for leases in weakest for n in itertools.islice(reversed(leases.values()), FEW))
        return [self._ledger.accounts[lease.node] for lease in newest]
