"""The counts that a run prints."""

from collections import Counter, defaultdict

MAX_PROBLEMS = 30


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())


def outcomes(records):
    """For each kind of call, how many ended in each way."""
    endings = {r["call"]: r["outcome"] for r in records if r["event"] == "settled"}
    kinds = defaultdict(Counter)
    for r in records:
        if r["event"] == "asked":
            kinds[r["kind"]][endings.get(r["call"], "unsettled when its client ended")] += 1
    return kinds


def show(seed, seconds, records, problems):
    faults = Counter(r["kind"] for r in records if r["event"] == "fault")
    kinds = outcomes(records)
    calls = sum(kinds.values(), Counter())
    print(f"Seed {seed}: {faults.total():,} faults and {calls.total():,} calls in {seconds:.0f} s")
    print(f"Faults: {_listed(faults)}")
    print(f"Calls: {_listed(calls)}")
    for kind, counts in sorted(kinds.items()):
        print(f"  {kind}: {_listed(counts)}")
    births = [r for r in records if r["event"] == "born"]
    actors, moves = len({r["actor"] for r in births}), sum(r["by"] == "move" for r in births)
    print(f"Actors: {actors}, with {len(births) - actors - moves} restarts and {moves} moves")
    roles = (r["name"].split("-")[0].rstrip("012") for r in records if r["event"] == "started")
    print(f"Started: {_listed(Counter(roles))}")
    print(f"Problems: {len(problems)}")
    for problem in problems[:MAX_PROBLEMS]:
        print(f"  {problem}")
