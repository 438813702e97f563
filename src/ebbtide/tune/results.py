"""What is known of each trial, and the folder that keeps it for a run that is interrupted."""

import fcntl
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

FORMAT = 2
REMEDY = "delete it to run that trial from its start"


@dataclass(eq=False)
class Result:
    number: int
    config: Any = None
    value: Any = None  # What the trial returned or, if that was None, last reported.
    error: BaseException | None = None
    pruned: bool = False
    reports: list[Any] = field(default_factory=list, repr=False)
    checkpoint: Any = field(default=None, repr=False)
    done: bool = field(default=False, repr=False)
    # What a study needs to have it again: its parameters or, once it is done, Optuna's record.
    suggestion: Any = field(default=None, repr=False)


class Folder:
    """A file for each trial, replaced whole at each checkpoint and when it finishes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = (self._path / "lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ValueError(f"another run is using {self._path}") from None

    def load(self, resume_raised: bool) -> dict[int, Result]:
        results = {}
        for file in self._path.glob("trial-*.pickle"):
            try:
                version, fields = pickle.loads(file.read_bytes())
            except Exception as error:
                raise ValueError(f"{file} cannot be read: {error!r}; {REMEDY}") from None
            if version != FORMAT:
                raise ValueError(f"{file} was written by another version of ebbtide; {REMEDY}")
            result = results[fields["number"]] = Result(**fields)
            # Whatever made it raise may have spoilt its checkpoint too.
            if self._raised(result).exists() and not (result.done or resume_raised):
                result.value, result.reports, result.checkpoint = None, [], None
        return results

    def save(self, result: Result) -> None:
        draft = self._path / "draft"
        draft.write_bytes(cloudpickle.dumps((FORMAT, vars(result))))
        draft.replace(self._path / f"trial-{result.number}.pickle")
        self._raised(result).unlink(missing_ok=True)

    def note_raised(self, result: Result) -> None:
        self._raised(result).touch()

    def _raised(self, result: Result) -> Path:
        return self._path / f"trial-{result.number}.raised"

    def close(self) -> None:
        self._lock.close()
