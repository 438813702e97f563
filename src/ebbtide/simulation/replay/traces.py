"""Reading traces. A row that cannot be used is an error that names its line."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ebbtide.model.errors import ConfigError
from ebbtide.model.resources import parse_size

R = TypeVar("R", bound=Struct)
Amount = Annotated[float, Meta(ge=0, le=1e10)]
Count = Annotated[int, Meta(ge=0, le=1024)]
MAX_BYTES = 1024**3
SWF_FIELDS = 18


class Machine(Struct, frozen=True):
    cpu_milli: Amount
    memory_mib: Amount
    gpu: Count
    model: str = ""


class Pod(Struct, frozen=True):
    cpu_milli: Amount
    num_gpu: Count
    gpu_milli: Annotated[int, Meta(ge=0, le=1000)]
    memory_mib: Amount = 0.0
    gpu_spec: str = ""

    def __post_init__(self) -> None:
        if self.num_gpu > 1 and self.gpu_milli != 1000:
            raise ValueError("several GPUs must be whole ones, with a gpu_milli of 1000")

    @property
    def demand(self) -> int:
        return self.num_gpu * self.gpu_milli


class BatchJob(Struct, eq=False):
    submitted_at: float
    run_s: float
    size: int
    requested_s: float | None


class Work(Struct):
    """A row of what a head records, or of a CSV of one's own."""

    arrival: Annotated[float, Meta(ge=0, le=1e11)]
    duration: Amount
    cpu: Amount = 1.0
    gpu: Amount = 0.0
    memory: int | str = 0
    kind: Literal["task", "actor", "movable"] = "task"

    def __post_init__(self) -> None:
        self.memory = parse_size(self.memory)


class _Instance(Struct):
    """A row of Alibaba's GPU trace of 2025. A time is missing if it lies outside the trace."""

    cpu_request: Amount
    gpu_request: Amount
    memory_request: Amount
    creation_time: Amount = 0.0
    scheduled_time: Amount = 0.0
    deletion_time: Amount | None = None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(
                MAX_BYTES + 1
            )
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} holds more than 1 GiB, which is the limit")
        return data.decode("utf-8-sig")
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{path} cannot be read as UTF-8 text, plain or gzipped: {error}"
        ) from None


def _table(path: Path) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    text = _text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)

    def rows() -> Iterator[tuple[int, list[str]]]:
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise ConfigError(f"{path}, line {reader.line_num}: {error}") from None

    found = rows()
    return [name.lower() for name in next(found, (0, list[str]()))[1]], found


def read_csv(path: Path, kind: type[R]) -> list[R]:
    return _convert(path, *_table(path), kind)


def _convert(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], kind: type[R]
) -> list[R]:
    for field in msgspec.structs.fields(kind):
        if header.count(field.name) > 1 or (field.required and field.name not in header):
            raise ConfigError(f"{path}: its header needs one {field.name!r}, and has {header}")
    records = []
    for line, cells in rows:
        try:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise ValueError(f"expected {len(header)} fields, not {len(cells)}")
            given = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
            if "kind" in given:
                given["kind"] = given["kind"].lower()
            records.append(msgspec.convert(given, kind, strict=False))
        except (ValueError, msgspec.ValidationError) as error:
            raise ConfigError(f"{path}, line {line}: {str(error).replace('`$.', '`')}") from None
    if not records:
        raise ConfigError(f"{path} has no rows")
    return records


def read_work(path: Path) -> list[Work]:
    header, rows = _table(path)
    if "cpu_request" not in header:
        return _convert(path, header, rows, Work)
    instances = _convert(path, header, rows, _Instance)
    end = max(max(n.scheduled_time, n.deletion_time or 0.0) for n in instances)
    return [
        Work(
            n.creation_time,
            max(0.0, (end if n.deletion_time is None else n.deletion_time) - n.scheduled_time),
            n.cpu_request,
            n.gpu_request,
            int(n.memory_request * 1024**3),
            "movable",
        )
        for n in instances
    ]


def read_swf(path: Path) -> tuple[list[BatchJob], int | None]:
    """The jobs that ran, cut off at the time that they asked for, and the header's processors."""
    jobs, processors = [], None
    for line, text in enumerate(_text(path).splitlines(), 1):
        name, _, value = text.strip().lstrip(";").partition(":")
        if name.strip().lower() == "maxprocs" and value.strip().isdecimal():
            processors = int(value)
        if not (words := text.partition(";")[0].split()):
            continue
        try:
            fields = [float(word) for word in words]
            if len(fields) != SWF_FIELDS or not all(-1 <= number < 1e11 for number in fields):
                raise ValueError(f"expected {SWF_FIELDS} numbers of at least -1")
        except ValueError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None
        submitted_at, run_s, requested_s = fields[1], fields[3], fields[8]
        size = int(fields[7] if fields[7] > 0 else fields[4])
        if run_s > 0 and size > 0:
            limit = requested_s if requested_s > 0 else None
            jobs.append(BatchJob(submitted_at, min(run_s, limit or run_s), size, limit))
    if not jobs:
        raise ConfigError(f"{path} has no job that ran")
    return sorted(jobs, key=lambda job: job.submitted_at), processors
