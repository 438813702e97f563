"""Virtual clusters: named sets of whole nodes. The head stores them as they are here."""

import re

from msgspec import Struct

from ebbtide.model.errors import Refused
from ebbtide.model.shape import is_job

DEFAULT = ""  # The name of the one that holds every node that is in no other.
MAX_CLUSTERS = 1000  # Those of jobs apart.
RECLAIM_S = 5.0
Quotas = dict[str, tuple[int, int]]  # The guarantee and the limit, by type of node.


class VirtualCluster(Struct, eq=False):
    name: str
    nodes: Quotas = {}
    parent: str | None = DEFAULT
    divisible: bool = False
    lend: bool = False
    reclaim_s: float = RECLAIM_S  # How long borrowers get to finish.
    job: str | None = None  # For a job cluster.
    revision: int = 1
    order: str = ""  # What changed it last, to know that order if it is given again.
    deadline_s: float | None = None  # For the drains that that order causes.

    def guarantee(self, kind: str) -> int:
        return self.nodes.get(kind, (0, 0))[0]

    def limit(self, kind: str) -> int:
        return self.nodes.get(kind, (0, 0))[1]


def check_cluster_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]{0,31}", name):
        raise Refused(f"a virtual cluster's name is 1 to 32 letters, digits, _ and -, not {name!r}")
    if name.lower() == "default" or is_job(name):
        raise Refused(f"the name {name!r} is reserved")


def title(name: str) -> str:
    return "the default cluster" if name == DEFAULT else f"virtual cluster {name}"
