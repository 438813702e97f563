"""What becomes of a call that was cut off: another attempt, or an error."""

from collections.abc import Iterator

from ebbtide.client.tasks import Task
from ebbtide.model.errors import TaskTimeout, WorkerLost
from ebbtide.model.messages import UNKNOWN_ITEM, Outcome

# Reruns after planned departures, which do not count against `retries`.
MAX_EVICTIONS = 10


def charge(task: Task, outcome: Outcome) -> bool:
    """Count a loss against a call that may have run. True if it may run again."""
    retries = task.terms.retries
    if outcome is Outcome.EVICTED and retries and task.evictions < MAX_EVICTIONS:
        task.evictions += 1
    elif task.losses < retries:
        task.losses += 1
    else:
        return False
    task.call.attempt += 1
    # Results of a chunk are lost together, so on its last try each item runs alone.
    task.solo |= task.losses == retries
    return True


def error_for(task: Task, outcome: Outcome, reason: str) -> BaseException:
    if outcome is Outcome.TIMED_OUT:
        return TaskTimeout(f"the call was stopped: {reason}")
    attempts = task.call.attempt
    return WorkerLost(f"the call failed after {attempts} attempt{'s' * (attempts > 1)}: {reason}")


def apportion(
    task: Task, outcome: Outcome, guilty: int, ids: Iterator[int]
) -> Iterator[tuple[Task, Outcome | None]]:
    """The parts of a lost call, each with the loss to count against it, if any."""
    # Items that ran before the guilty one lost their results, but they did not time out.
    collateral = Outcome.CRASHED if outcome is Outcome.TIMED_OUT else outcome
    if task.items == 1:
        yield task, outcome
    elif guilty == UNKNOWN_ITEM or guilty >= task.items:
        task.solo = True
        yield task, collateral
    else:
        spans = (
            (0, guilty, collateral),
            (guilty, guilty + 1, outcome),
            (guilty + 1, task.items, None),
        )
        for first, last, loss in spans:
            if first < last:
                yield task.part(next(ids), first, last), loss
