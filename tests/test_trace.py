"""The timeline that `Client.trace` writes."""

import asyncio
import itertools
import json
import os
import time

import pytest
from support import Counter, echo

from ebbtide.client import trace


def slices(path):
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    return [
        event | {"node": names[event["pid"], None], "worker": names[event["pid"], event["tid"]]}
        for event in events
        if event["ph"] == "X"
    ]


def spin():
    started = time.monotonic()
    while time.monotonic() < started + 0.02:
        pass
    return os.getpid()


class Meeting:
    def __init__(self):
        self.barrier = asyncio.Barrier(3)

    async def meet(self):
        await self.barrier.wait()


def test_each_call_is_a_slice_on_its_worker(client, tmp_path):
    client.submit(echo, "before").result()
    with client.trace(path := tmp_path / "run.json"):
        pid = client.submit(spin).result()
        assert sum(client.map(abs, range(1000))) == 499_500
        client.submit(int, "x").exception()
    client.submit(echo, "after").result()
    found = slices(path)
    [spun], [failed] = ([s for s in found if s["name"] == name] for name in ("spin", "int"))
    assert (spun["worker"], spun["dur"] >= 20_000) == (f"worker {pid}", True)
    assert spun["node"] in {node.id for node in client.nodes()}
    assert failed["args"]["raised"] and not spun["args"]["raised"]
    chunks = [s["args"] for s in found if s["name"] == "abs"]
    assert sum(chunk["items"] for chunk in chunks) == 1000 and "raised" not in chunks[0]
    assert {s["name"] for s in found} == {"spin", "abs", "int"}


def test_calls_that_overlap_get_a_row_each(client, tmp_path):
    actor = client.options(concurrency=3).actor(Meeting)
    with client.trace(path := tmp_path / "run.json"):
        for call in [actor.meet() for _ in range(3)]:
            call.result()
    client.kill(actor)
    assert len({s["tid"] for s in slices(path) if s["name"] == "meet"}) == 3
    assert {s["worker"].split()[0] for s in slices(path)} == {actor._id}


def test_no_slices_overlap_on_a_row(client, tmp_path):
    actor = client.options(concurrency=4).actor(Counter)
    calls = [actor.run(spin) for _ in range(8)]
    calls[0].result()  # So that others are running when the trace begins.
    with client.trace(path := tmp_path / "run.json"):
        calls += [actor.run(spin) for _ in range(8)] + [client.submit(abs, n) for n in range(500)]
        assert not any(call.exception() for call in calls)
    client.kill(actor)
    found = sorted(slices(path), key=lambda s: (s["tid"], s["ts"]))
    neighbours = [(a, b) for a, b in itertools.pairwise(found) if a["tid"] == b["tid"]]
    assert len(neighbours) > 400 and all(a["ts"] + a["dur"] <= b["ts"] for a, b in neighbours)


def test_a_trace_is_written_though_the_run_fails_and_says_what_it_left_out(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(trace, "MAX_CALLS", 2)
    _, client = start(1)
    path = tmp_path / "run.json"
    with pytest.warns(match="last 3 calls"), pytest.raises(KeyError), client.trace(path):
        for number in range(5):
            client.submit(echo, number).result()
        client.shutdown()
        raise KeyError
    assert len(slices(path)) == 2


def test_a_bad_path_is_refused_before_the_work(client, tmp_path):
    with pytest.raises(FileNotFoundError), client.trace(tmp_path / "absent" / "run.json"):
        pytest.fail("it began")
