"""The timeline that `Client.trace` writes."""

import asyncio
import itertools
import json
import os
import time

import pytest
from support import echo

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
    assert sum(s["args"]["items"] for s in found if s["name"] == "abs") == 1000
    assert {s["name"] for s in found} == {"spin", "abs", "int"}


def test_calls_that_overlap_get_a_row_each(client, tmp_path):
    actor = client.options(concurrency=3).actor(Meeting)
    with client.trace(path := tmp_path / "run.json"):
        for call in [actor.meet() for _ in range(3)]:
            call.result()
    client.kill(actor)
    assert len({s["tid"] for s in slices(path) if s["name"] == "meet"}) == 3
    assert all(a["worker"] == b["worker"] for a, b in itertools.pairwise(slices(path)))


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
