"""What must hold of a journal. Each check yields a sentence for each breach."""

from collections import Counter


def _of(records, event):
    return (record for record in records if record["event"] == event)


def _answered(records):
    return {r["call"] for r in _of(records, "settled") if r["outcome"] == "right"}


def nothing_runs_twice(records):
    starts = Counter(r["call"] for r in records if r["event"] == "began" or r.get("once"))
    return (f"{call} ran {count} times" for call, count in starts.items() if count > 1)


def one_copy_serves(records):
    """A copy that was cut off may finish a call, but its caller must not get that reply."""
    answered, births, newest = _answered(records), {}, {}
    for position, r in enumerate(records):
        if r["event"] == "born":
            births[r["copy"]] = position
        elif r["event"] == "began":
            newest[r["actor"]] = max(r["copy"], newest.get(r["actor"], r["copy"]), key=births.get)
        elif r["event"] == "served" and r["call"] in answered and r["copy"] != newest[r["actor"]]:
            yield (
                f"{r['call']} was answered by copy {r['copy']} of actor {r['actor']} "
                f"after copy {newest[r['actor']]} had begun serving"
            )


def moves_keep_state(records):
    answered, counts = _answered(records), {}
    for r in _of(records, "began"):
        if r["call"] in answered:
            if r["count"] <= counts.get(r["life"], 0):
                yield f"{r['call']} found that actor {r['actor']} had forgotten earlier calls"
            counts[r["life"]] = r["count"]


def calls_run_in_order(records):
    """All calls on one copy, and across copies those that were answered."""
    answered, turns = _answered(records), {}
    for r in _of(records, "began"):
        scopes = [(r["caller"], r["copy"])] + [(r["caller"], None)] * (r["call"] in answered)
        if any(r["turn"] < turns.get(scope, 0) for scope in scopes):
            yield f"{r['call']} ran after a later call of its caller"
        turns.update(dict.fromkeys(scopes, r["turn"]))


def futures_end_well(records):
    killed = {r["name"] for r in _of(records, "exited") if r["killed"]}
    endings = Counter(r["call"] for r in _of(records, "settled"))
    for r in _of(records, "asked"):
        if endings[r["call"]] > 1:
            yield f"{r['call']} ({r['kind']}) settled {endings[r['call']]} times"
        elif not endings[r["call"]] and r["client"] not in killed:
            yield f"{r['call']} ({r['kind']}) never settled"
    for r in _of(records, "settled"):
        if r["outcome"] == "wrong":
            yield f"{r['call']} gave neither its value nor a named error: {r['text']}"
    for r in _of(records, "crashed"):
        yield f"{r['client']} met an error that is not ebbtide's: {r['text']}"


def breaches(records):
    checks = (
        one_copy_serves,
        nothing_runs_twice,
        moves_keep_state,
        calls_run_in_order,
        futures_end_well,
    )
    return [breach for check in checks for breach in check(records)]
