"""Small pure parts: amounts, frames and the measuring of a machine."""

import asyncio
import contextlib
import os
import socket

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from ebbtide.hardware.measure import Cgroups, capacity
from ebbtide.model import messages as m
from ebbtide.model import resources
from ebbtide.model.machine import ProtocolError
from ebbtide.wire import link
from ebbtide.wire.frames import Parser, frame
from ebbtide.wire.link import Link


@given(st.lists(st.integers(1, 100_000), min_size=1))
def test_decimal_fractions_add_up_exactly(ten_thousandths):
    parts = [resources.to_units("cpu", n / 10_000) for n in ten_thousandths]
    assert sum(parts) == resources.to_units("cpu", sum(ten_thousandths) / 10_000)


@given(st.floats(min_value=0, max_value=1e6, exclude_min=True))
def test_no_amount_counts_as_nothing(amount):
    assert resources.to_units("cpu", amount) > 0


@given(st.lists(st.binary(max_size=300)), st.integers(1, 50))
def test_frames_survive_any_split(payloads, step):
    sent = [m.Value(n, data) for n, data in enumerate(payloads)]
    stream, parser = memoryview(b"".join(map(frame, sent))), Parser()
    parts = (stream[start : start + step] for start in range(0, len(stream), step))
    assert [message for part in parts for message in parser.feed(part)] == sent


@given(st.binary(max_size=60))
def test_garbage_is_a_message_or_a_protocol_error(body):
    with contextlib.suppress(ProtocolError):
        [message] = Parser().feed(memoryview(len(body).to_bytes(4, "little") + body))
        assert isinstance(message, m.Message)


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(ProtocolError, match="past the limit"):
        Parser().feed(memoryview(b"\xff\xff\xff\x7f"))


CGROUPS = {
    "v2, limited by an ancestor": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/memory.max": "1000000",
        "sys/fs/cgroup/pod/memory.current": "900",
        "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 200\nactive_file 100",
    },
    "v1, in a container that sees its own cgroup as the root": {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
    },
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_cgroup_limits_are_honoured(tmp_path, layout):
    for name, text in CGROUPS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    cgroups = Cgroups(tmp_path)
    total = resources.to_public(capacity(None, None, None, None, cgroups=cgroups))
    assert total == {"cpu": 1, "memory": 1_000_000}
    assert [cgroups.memory_in_use(folder) for folder in cgroups.memory_limits()] == [600]


def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    total = resources.to_public(capacity(None, None, None, None, cgroups=Cgroups(tmp_path)))
    assert 1 <= total["cpu"] <= os.cpu_count() and total["memory"] > 2**28


@pytest.mark.parametrize("tcp", [False, True])
def test_a_reset_behind_unread_data_is_noticed(tcp):
    async def main():
        ours, theirs = socket.socketpair()
        if tcp:
            with ours, theirs, socket.create_server(("127.0.0.1", 0)) as server:
                pair = socket.create_connection(server.getsockname()), server.accept()[0]
            ours, theirs = pair
        ours.sendall(b"never read, so that closing resets")
        theirs.sendall(frame(m.Heard(1.0)))
        theirs.close()
        seen, closed = [], asyncio.Event()
        Link(ours, memoryview(bytearray(100)), seen.extend, closed.set)
        await asyncio.wait_for(closed.wait(), 20)
        return seen

    assert uvloop.run(main()) == [m.Heard(1.0)]


def test_a_link_resumes_its_feeder_when_its_peer_reads_a_little_and_then_sticks(monkeypatch):
    async def main():
        (near, far), (fed, source) = socket.socketpair(), socket.socketpair()
        heard, scratch = asyncio.Event(), memoryview(bytearray(2**20))
        out = link.Link(near, scratch, list, list)
        feeder = link.Link(fed, scratch, lambda _: heard.set(), list)
        out.may_spool = True
        while not out.congested:
            out.send(m.Output(1, bytes(50_000)))
        out.throttle(feeder)
        source.sendall(frame(m.Bye()))
        far.recv(2**20)  # Enough to leave it no longer congested.
        await asyncio.wait_for(heard.wait(), 10)
        assert 0 < out.unsent_bytes <= link.CONGESTED_BYTES
        for each in (out.abort, feeder.abort, far.close, source.close):
            each()

    monkeypatch.setattr(link, "STUCK_S", 0.2)
    asyncio.run(main())
