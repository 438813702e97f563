"""Turns samples into medians, ratios and verdicts, as tables or as data."""

import importlib.metadata
import os
import platform
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.runner import Result
from benchmarks.spec import COMPARISONS, Limit, Metric, Ratio
from benchmarks.systems import SYSTEMS


@dataclass(frozen=True)
class Row:
    """One metric of one workload, over all systems."""

    result: Result
    metric: Metric
    samples: dict[str, list[float]]

    def median(self, system: str | None) -> float | None:
        return statistics.median(self.samples[system]) if system in self.samples else None

    @property
    def ratio(self) -> float | None:
        ours, theirs = self.median(self.metric.subject), self.median(self.metric.baseline)
        return ours / theirs if ours is not None and theirs else None

    def meets(self, target: Limit | None) -> bool | None:
        """None if there is no target, or a figure that it needs is missing."""
        value = self.ratio if isinstance(target, Ratio) else self.median(self.metric.subject)
        if target is None or value is None:
            return None
        return COMPARISONS[target.comparison](value, target.bound)


def as_text(results: list[Result], systems: Sequence[str], *, quick: bool, markdown: bool) -> str:
    rows = _rows(results)
    measured = [name for name in systems if any(name in r.workload.systems for r in results)]
    figures = [["Median", *measured]] + [
        [f"{row.metric.title} ({row.metric.unit})", *(_figure(row, name) for name in measured)]
        for row in rows
    ]
    targets = [["Target", "Ratio", "Must reach", "Aim"]] + [
        [
            row.metric.title,
            _ratio(row),
            *(_verdict(row, t) for t in (row.metric.must, row.metric.aim)),
        ]
        for row in rows
        if row.metric.subject in systems
    ]
    sections = [_setting(systems), _table(figures, markdown)]
    if len(targets) > 1:
        sections.append(_table(targets, markdown))
    if quick:
        sections.append("A quick run: the targets are set for the full sizes.")
    sections += [
        f"FAILED: {result.workload.name} on {system}\n\n{textwrap.indent(why, '    ')}"
        for result in results
        for system, why in result.failures.items()
    ]
    return "\n\n".join(sections)


def as_data(results: list[Result], systems: Sequence[str], *, quick: bool) -> dict:
    rows = [
        {
            "workload": row.result.workload.name,
            "metric": row.metric.title,
            "unit": row.metric.unit,
            "medians": {system: row.median(system) for system in row.samples},
            "samples": row.samples,
            "failures": row.result.failures,
            "subject": row.metric.subject,
            "baseline": row.metric.baseline,
            "ratio": row.ratio,
            "must_met": row.meets(row.metric.must),
            "aim_met": row.meets(row.metric.aim),
        }
        for row in _rows(results)
    ]
    return {"setting": _setting(systems), "quick": quick, "rows": rows}


def _rows(results: list[Result]) -> list[Row]:
    return [
        Row(result, metric, {name: [s[i] for s in got] for name, got in result.samples.items()})
        for result in results
        for i, metric in enumerate(result.workload.metrics)
    ]


def _setting(systems: Sequence[str]) -> str:
    parts = [
        f"{len(os.sched_getaffinity(0))} cores ({platform.machine()})",
        f"Python {platform.python_version()}",
    ]
    distributions = importlib.metadata.packages_distributions()
    for package in dict.fromkeys(SYSTEMS[system].package for system in systems):
        for name in set(distributions.get(package, ())):
            parts.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(parts)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{4 if 1 <= value < 2 else 3}g}"


def _figure(row: Row, system: str) -> str:
    if system in row.result.failures:
        return "FAILED"
    median = row.median(system)
    return "-" if median is None else _number(median)


def _ratio(row: Row) -> str:
    return "-" if row.ratio is None else f"{_number(row.ratio)}x {row.metric.baseline}"


def _verdict(row: Row, target: Limit | None) -> str:
    if target is None:
        return "-"
    unit = "x" if isinstance(target, Ratio) else f" {row.metric.unit}"
    verdict = {True: "met", False: "MISSED", None: "not measured"}[row.meets(target)]
    return f"{target.comparison} {_number(target.bound)}{unit}: {verdict}"


def _table(rows: list[list[str]], markdown: bool) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = []
    for title, *cells in [rows[0], rule, *rows[1:]]:
        padded = [title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        lines.append(f"| {' | '.join(padded)} |" if markdown else "  ".join(padded))
    return "\n".join(lines)
