"""The command line. It exits with 1 if a trial failed; a missed target is only reported."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks import report, runner
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import load_workloads


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def available(names: list[str], reason_to_skip: Callable[[str], str | None]) -> list[str]:
    kept = []
    for name in names:
        if reason := reason_to_skip(name):
            print(f"Skipped {name}: {reason}.")
        else:
            kept.append(name)
    return kept


def main() -> int:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Compare ebbtide with its peers."
    )
    usual = [name for name, workload in workloads.items() if not workload.on_request]
    for flag, known, default in (("--only", workloads, usual), ("--systems", SYSTEMS, SYSTEMS)):
        parser.add_argument(
            flag,
            type=names_from(known),
            default=list(default),
            metavar="NAME,...",
            help=f"any of: {', '.join(known)}",
        )
    parser.add_argument("--quick", action="store_true", help="one round of smaller workloads")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no directory {args.json.parent}")

    systems = available(args.systems, runner.reason_to_skip)
    chosen = available(args.only, lambda name: workloads[name].reason_to_skip())

    # Unwind as for Ctrl-C, so that the running trial's processes are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = [runner.run(workloads[name], systems, args.quick) for name in chosen]
    print(report.as_text(results, systems, quick=args.quick, markdown=args.markdown))
    if args.json:
        data = report.as_data(results, systems, quick=args.quick)
        args.json.write_text(json.dumps(data, indent=2) + "\n")
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
