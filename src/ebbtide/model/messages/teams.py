"""Virtual clusters and jobs, between a client and the head."""

from ebbtide.model.messages.questions import Question
from ebbtide.model.messages.residents import CreateActor
from ebbtide.model.virtual import Quotas

MAX_LOG_BYTES = 4 * 1024**2
STOP_GRACE_S = 10.0  # For a job: from SIGTERM to SIGKILL.


class CreateCluster(Question):
    name: str
    nodes: Quotas
    divisible: bool
    lend: bool
    reclaim_s: float


class UpdateCluster(Question):
    name: str
    nodes: Quotas | None
    revision: int | None = None
    lend: bool | None = None
    reclaim_s: float | None = None
    deadline_s: float | None = None


class RemoveCluster(Question):
    name: str
    force: bool
    again: bool = False


class ListClusters(Question):
    name: str | None


class SubmitJob(Question):
    runner: CreateActor
    command: list[str]
    nodes: dict[str, int]
    submitted_at: float


class ListJobs(Question):
    job: str | None


class StopJob(Question):
    job: str


class AwaitJob(Question):
    job: str
    or_stopping: bool


class ReadLog(Question):
    job: str
    offset: int
    follow: bool  # Wait for more, unless the job has ended.


class JobOutput(Question):
    job: str
    offset: int
    data: bytes


class JobExited(Question):
    job: str
    code: int
    reason: str
