"""Tokens, roles, TLS, the relay and uploads."""

import asyncio
import contextlib
import json
import os
import socket
import ssl
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Counter, alive, echo, run_script, wait_for, where

import ebbtide
from ebbtide.model import messages as m
from ebbtide.model.credentials import Token
from ebbtide.model.nodes import NodeInfo
from ebbtide.model.options import Traits
from ebbtide.model.shape import Shape
from ebbtide.wire import addresses, archives, handshake, tls
from ebbtide.wire.channel import Channel
from ebbtide.wire.frames import frame
from ebbtide.wire.limits import raise_file_limit

CONTEXT = tls.serving(tls.generate())[0]


@pytest.fixture
def team(standing):
    standing.head()
    standing.worker_node = standing.node(
        "--cpu", "2", token=standing.create_token("machines", "node")
    )
    with standing.client() as admin:
        wait_for(admin.nodes)
    return standing


def replies(address, token, *messages):
    """All that a peer is told before its connection is closed."""
    with asyncio.run(handshake.dial(address, token)) as sock:
        channel, found = Channel(sock), []
        sock.sendall(b"".join(map(frame, messages)))
        while (more := channel.receive()) is not None:
            found += more
    return found


def test_roles(team):
    user, viewer, machine = (
        team.create_token(n, r) for n, r in (("u", "user"), ("v", "read-only"), ("m", "node"))
    )
    listing = json.loads(team.run("token", "list", "--json").stdout)
    assert {t["name"]: t["role"] for t in listing}.items() >= {
        "u": "user",
        "v": "read-only",
    }.items()
    assert "exists" in team.run("token", "create", "u").stderr
    assert "needs an admin token" in team.run("token", "create", "x", token=user).stderr
    with team.client(user) as client:
        node = client.submit(where).result()
        assert isinstance(client.drain(node).exception(), ebbtide.AuthError)
        assert isinstance(
            client.submit(lambda: ebbtide.Client().drain(node).result()).exception(),
            ebbtide.AuthError,
        )
    with team.client(viewer) as client:
        assert len(client.nodes()) == 1
        assert isinstance(client.submit(where).exception(), ebbtide.AuthError)
        assert "read-only" in str(client.actor(Counter).add(1).exception())
        with pytest.raises(ebbtide.AuthError):
            client.group([{"cpu": 1}]).wait()
    with pytest.raises(ebbtide.AuthError):
        team.client(machine).nodes()
    refused = team.node(token=user)
    assert refused.wait() == 1 and "needs a node token" in refused.stderr.read()


def test_a_user_cannot_touch_another(team):
    with (
        team.client(team.create_token("alice")) as alice,
        team.client(team.create_token("bob")) as bob,
    ):
        actor, group = alice.options(name="mine").actor(Counter), alice.group([{"cpu": 1}])
        assert actor.add(1).result() == 1 and group.wait(20)
        with pytest.raises(ebbtide.NotFound):
            bob.get_actor("mine")
        assert bob.options(name="mine").actor(Counter, 7).add(0).result() == 7
        assert "another user" in str(bob.submit(lambda: actor.add(1).result()).exception())
        for attempt in (
            lambda: bob.kill(actor),
            lambda: bob.options(group=group).submit(where).result(),
            lambda: bob.options(group=group).actor(Counter),
            lambda: bob.submit(lambda: group.resize([{"cpu": 2}])).result(),
        ):
            with pytest.raises(ebbtide.AuthError, match="another user"):
                attempt()
        bob.submit(group.remove).result()

        # Nor by going to the node, with the pass that his own lease earned him.
        [route] = bob._session._machine.routes.values()
        [lease] = (q.actor.lease for q in alice._session._machine.queues.values() if q.actor)
        environment = bob._session.environment()
        assert (
            replies(route.address, route.token, m.Attach(alice._session.id, environment, 0)) == []
        )
        inside = m.Attach(f"{bob._session.id}/x", environment, 0)
        told = replies(
            route.address, route.token, inside, m.Calls(1, [m.Call(1, 1, b"")]), m.Open(2, lease)
        )
        assert told in ([], [m.Report(1, [], [1], 0, 0, None)])
        with pytest.raises(ebbtide.AuthError):
            replies(route.address, team.token)
        assert actor.add(1).result() == 2 and group.wait(0)


def test_revoking_takes_effect_on_live_connections(team, gate):
    client = team.client(team.create_token("alice"))
    detached = client.options(detached=True).actor(Counter).pid().result()
    future = client.submit(gate.hold)
    [(_, _, worker)] = gate.wait_for(1)
    assert team.run("token", "revoke", "alice").returncode == 0
    assert isinstance(future.exception(20), ebbtide.AuthError)
    wait_for(lambda: not alive(worker) and not alive(detached))
    team.run("token", "revoke", "machines")
    assert team.worker_node.wait(20) == 1 and "revoked" in team.worker_node.stderr.read()


def test_secrets_stay_where_they_belong(standing):
    standing.head('[[manager]]\nname = "a"\nmin_nodes = 1')
    token = standing.create_token("alice")
    with standing.client(token) as client:
        seen = client.submit(lambda: (dict(os.environ), psutil.Process().environ())).result()
        [node] = client.nodes()
        own = psutil.Process(node.pid).environ()["EBBTIDE_TOKEN"]
        visible = repr([seen, psutil.Process(node.pid).cmdline()]).encode()
        stored = b"".join(path.read_bytes() for path in standing.folder.glob("state/state.*"))
        for secret in (Token.parse(text).secret.encode() for text in (own, token, standing.token)):
            assert secret not in visible and secret not in stored
        for claim in (None, "a-other-1"):
            [refusal] = replies(
                standing.address,
                own,
                m.Join(NodeInfo(claim, "a", {"process slots": 1}, {}, "@x", 0)),
            )
            assert "not for that node" in refusal.reason


@pytest.mark.parametrize("relay", [False, True])
@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_tls_and_the_relay_carry_everything(standing, monkeypatch, relay, host):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("there is no IPv6 loopback")
    monkeypatch.setenv("EBBTIDE_TLS", "1")
    standing.address = f"{host}:0"
    standing.head()
    standing.node("--listen", f"{host}:0")
    if relay:
        monkeypatch.setenv("EBBTIDE_RELAY", "1")
    with standing.client() as client:
        wait_for(client.nodes)
        large = os.urandom(30_000_000)
        echoes = [
            client.submit(echo, large),
            client.submit(lambda: ebbtide.Client().submit(abs, -1).result()),
        ]
        assert sum(client.map(echo, range(20_000), chunksize=1)) == sum(range(20_000))
        assert [future.result() for future in echoes] == [large, 1]
        socks = [link._sock for link in client._session._shell.links.values()]
        assert [type(sock) for sock in socks] == [ssl.SSLSocket] * 2
        assert len({sock.getpeername() for sock in socks}) == (1 if relay else 2)
    with pytest.raises(ebbtide.AuthError, match="not the one that the token pins"):
        standing.client(str(Token.parse(standing.token)._replace(pin="0" * 40)))


def test_a_client_that_cannot_reach_a_node_finds_the_relay_by_itself(standing):
    standing.head()
    standing.node("--listen", "127.0.0.1:0")
    with (
        standing.client() as client,
        pytest.MonkeyPatch.context() as patch,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        patch.setattr(addresses, "reachable", lambda *_, **__: addresses.of(closed))
        wait_for(client.nodes)
        assert client.submit(echo, 1).result() == 1


def test_plain_text_from_beyond_loopback_is_refused(monkeypatch):
    monkeypatch.setattr(handshake, "_is_local", lambda sock: False)
    ours, theirs = socket.socketpair()
    theirs.sendall(b"ebbtide\n")
    assert asyncio.run(handshake.accept(ours, tls.serving(tls.generate())[0], print, print)) is None
    with theirs, contextlib.suppress(ConnectionResetError):
        assert theirs.recv(1) == b""


def test_an_operators_own_certificate(standing, monkeypatch):
    certificate, marker, key = tls.generate().partition("-----BEGIN PRIVATE")
    (standing.folder / "cert.pem").write_text(certificate.replace("\n", "\r\n"), "utf-8-sig")
    (standing.folder / "key.pem").write_text(marker + key)
    standing.head(
        "", "--tls-cert", standing.folder / "cert.pem", "--tls-key", standing.folder / "key.pem"
    )
    monkeypatch.setenv("EBBTIDE_TLS", "1")
    assert tls.pin_of(ssl.PEM_cert_to_DER_cert(certificate)) in standing.token
    with standing.client() as client:
        assert client.nodes() == []


@given(st.sampled_from([b"", b"ebbtide\n", b"\x16\x03\x01"]), st.binary(max_size=800))
def test_no_garbage_gets_through_the_handshake(prefix, garbage):
    async def attempt():
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(prefix + garbage * 3)
            theirs.shutdown(socket.SHUT_WR)
            known = (Token("a", "b").verifier, "anyone")
            return await handshake.accept(ours, CONTEXT, lambda _: known, print), ours.fileno()

    assert asyncio.run(attempt()) == (None, -1)


def test_idle_strangers_hold_up_nobody_and_are_dropped(team):
    with contextlib.ExitStack() as stack:
        raise_file_limit()
        target = addresses.split(team.address)
        idle = [stack.enter_context(socket.create_connection(target)) for _ in range(1000)]
        with team.client() as client:
            assert client.submit(echo, 1).result() == 1
        assert all(sock.recv(1) == b"" for sock in idle)


def test_a_malformed_message_costs_only_its_sender(team):
    token = team.create_token("alice")
    slot, cpu = ("process slots", 1), ("cpu", 5)
    recipe = m.Recipe("", m.Environment(b"", [], 0), 1, b"", {})
    for bad in (
        m.Work(1, "", None, []),
        *(
            m.Demand([m.Want(1, Shape(n), 1, 0, None)])
            for n in ((("cpu", -5), slot), (cpu, cpu, slot), ())
        ),
        m.CreateActor(
            1,
            m.ActorInfo("actor-1", "", []),
            Shape((("x", 0), slot), kind="actor"),
            Traits(),
            1,
            (),
            recipe,
        ),
        m.CreateGroup(1, "group-1", [Shape((), kind="bundle")], "pack", True, None),
        m.CreateGroup(
            1, "group-1", [Shape((cpu,), kind="bundle", group="group-2")], "pack", True, None
        ),
    ):
        assert len(replies(team.address, token, m.Hello("alice@1"), bad)) <= 1
    node, total = team.create_token("m", "node"), dict([slot])
    stray = m.Holdings(0, [m.Proposal(1, "", 1, Shape((slot,)), (), 99)], [], [], [])
    for bad in (
        m.Join(NodeInfo(None, "a\0", total, {}, "", 0)),
        m.Join(NodeInfo(None, "a", total, {}, "", 0), 0, stray),
    ):
        assert replies(team.address, node, bad) == []
    for address in ("1..2:x", "0.0.0.0:" + "9" * 5000):
        replies(team.address, node, m.Join(NodeInfo(None, "a", total, {}, address, 0)), m.Bye())
    assert (
        "cannot be used as this client"
        in replies(team.address, token, m.Hello("admin@1"))[0].reason
    )
    with team.client() as client:
        assert client.submit(echo, 1).result() == 1


def test_upload(team, tmp_path):
    project = tmp_path / "project"
    (project / "pkg").mkdir(parents=True)
    (project / "pkg/__init__.py").write_text("def answer(): return open('data.txt').read()")
    (project / "data.txt").write_text("42")
    (project / "big.log").write_text("x")
    (project / ".gitignore").write_text("*.log\r\n", "utf-8-sig")
    source = """
        import os, shutil, sys, ebbtide
        os.chdir(sys.argv[1])
        sys.path.append(sys.argv[1])
        import pkg
        class Holder:
            def ask(self): return ebbtide.Client().submit(pkg.answer).result()
        def look(): return os.getcwd(), sorted(os.listdir())
        first, second, bare = (
            ebbtide.Client(sys.argv[2], token=sys.argv[3], upload=what) for what in (["."], ".", [])
        )
        shutil.rmtree(sys.argv[1])  # As on another machine.
        assert first.submit(pkg.answer).result() == second.actor(Holder).ask().result() == "42"
        folder, files = first.submit(look).result()
        assert files == [".gitignore", "data.txt", "pkg"]
        assert second.submit(look).result()[0] == folder
        print(folder, *bare.submit(pkg.answer).exception().__notes__)
    """
    folder, note = run_script(tmp_path, source, project, team.address, team.token).split(" ", 1)
    assert "cannot import pkg" in note and "Client(upload=['pkg'])" in note
    team.worker_node.kill()
    wait_for(lambda: not os.path.exists(folder))


def test_what_cannot_be_uploaded(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no file, folder or module"):
        ebbtide.Client(upload=["no_such_thing"])
    (tmp_path / "weights.bin").write_bytes(bytes(2000))
    monkeypatch.setattr(archives, "MAX_UPLOAD_BYTES", 1000)
    with pytest.raises(ebbtide.PayloadTooLarge, match=r"largest file is .*weights\.bin"):
        ebbtide.Client(upload=[tmp_path])


def test_the_ignore_files_of_a_repository_apply(tmp_path):
    for name, text in {
        ".git/HEAD": "",
        ".gitignore": "*.csv\nbuild/\n",
        "app/.gitignore": "!keep.csv\n",
        "app/keep.csv": "",
        "app/drop.csv": "",
        "app/build/x.py": "",
        "app/env/pyvenv.cfg": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "app/loop").symlink_to(tmp_path / "app")
    digest, archive = archives.pack([tmp_path / "app", sys.modules["support"]])
    archives.unpack(archive, tmp_path / "out", digest)
    found = {
        str(p.relative_to(tmp_path / "out" / digest))
        for p in tmp_path.glob("out/**/*")
        if p.is_file()
    }
    assert found == {"app/.gitignore", "app/keep.csv", "support.py"}
