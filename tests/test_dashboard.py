import asyncio
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE_S, Counter, alive, start_script, wait_for

from ebbtide.api.dashboard import Dashboard
from ebbtide.dashboard import routes, visitors
from ebbtide.model import messages as m
from ebbtide.model.errors import AuthError, ClusterUnavailable, ConfigError

OFFLINE = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium")) is None:
        if "chromium" in os.environ.get("EBBTIDE_REQUIRE", "").split(","):
            pytest.fail("the chromium tests must run here, but it is not on PATH")
        pytest.skip("chromium is not on PATH")
    # Playwright keeps a loop running in this thread, so other tests here start theirs in another.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE.split())
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """It fails the test on an error in a script, or a breach of the content policy."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda line: "Failed to load" in line.text or errors.append(line.text))
    yield page
    page.close()
    assert errors == []


def serve(standing, listen="127.0.0.1:0", config=None):
    head = standing.head(config, "--dashboard", "--dashboard-listen", listen)
    return head, head.stderr.readline().split(" is at ")[1].strip()


def request(url, path, token=None, body=None, method=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_S)
    headers |= {"Authorization": f"Bearer {token.strip()}"} if token else {}
    connection.request(method or ("POST" if body else "GET"), path, body, headers)
    with connection.getresponse() as response:
        response.text = response.read().decode()
    connection.close()
    return response


def test_nothing_is_told_or_done_without_a_token_in_the_header(shared_cluster, client):
    url, token = shared_cluster.dashboard(), shared_cluster.token
    order = json.dumps({"node": client.nodes()[0].id})
    assert request(url, "/api/overview", token).status == 200
    assert request(url, "/api/overview", "admin-1.wrong").status == 401
    assert request(url, f"/api/overview?token={token}", Cookie=f"token={token}").status == 401
    assert request(url, "/api/log?job=job-1").status == 401
    assert request(url, "/api/drain", body=order).status == 401
    foreign = {"Sec-Fetch-Site": "cross-site"}
    assert request(url, "/api/drain", token, order, **foreign).status == 403
    preflight = request(url, "/api/drain", method="OPTIONS", Origin="http://127.0.0.1:1")
    assert (preflight.status, preflight.getheader("Access-Control-Allow-Origin")) == (405, None)
    assert "frame-ancestors 'none'" in request(url, "/").getheader("Content-Security-Policy")
    assert client.nodes()[0].state == "ready"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/api/overview?rows=5000", None, 400, "rows"),
        ("/api/overview?skip=x", None, 400, "skip"),
        ("/api/log", None, 400, "job"),
        ("/api/log?job=job-1", None, 404, "no job"),
        ("/api/drain", "{", 400, "truncated"),
        ("/api/drain", '{"node": "n", "deadline": -1}', 400, "deadline"),
        ("/api/drain", '{"node": "n"}', 404, "no node"),
        ("/routes.py", None, 404, "Not Found"),
    ],
)
def test_bad_requests_name_the_cause(shared_cluster, path, body, status, cause):
    response = request(shared_cluster.dashboard(), path, shared_cluster.token, body)
    assert (response.status, cause in response.text) == (status, True), response.text


def test_it_listens_only_on_a_free_port_of_loopback(shared_cluster):
    with pytest.raises(ConfigError, match=r"SSH tunnel.*TLS proxy"):
        Dashboard(shared_cluster.address, "0.0.0.0:0")
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigError, match="in use"),
    ):
        Dashboard(shared_cluster.address, f"127.0.0.1:{taken.getsockname()[1]}")


def test_sessions_are_bounded_and_close_when_idle(shared_cluster, monkeypatch):
    monkeypatch.setattr(visitors, "MAX_SESSIONS", 1)
    monkeypatch.setattr(visitors, "IDLE_S", 0.05)

    async def visit():
        known = visitors.Visitors(shared_cluster.address)
        async with known.session(shared_cluster.token) as first:
            pass
        with pytest.raises(AuthError):
            async with known.session("admin-1.wrong"):
                pass
        first.check_open()
        async with known.session(f"{shared_cluster.token}.") as second:  # Another spelling.
            await asyncio.to_thread(wait_for, lambda: first.closed)
        second.check_open()
        sweeping = asyncio.create_task(known.close_idle_forever())
        await asyncio.to_thread(wait_for, lambda: second.closed)
        sweeping.cancel()
        return first.closed and second.closed

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, visit()).result()


def test_it_ends_with_its_owner_even_if_a_forked_child_lives(shared_cluster, tmp_path):
    source = """
        import os, sys
        from ebbtide.api.dashboard import Dashboard

        dashboard = Dashboard(sys.argv[1], "127.0.0.1:0")
        if os.fork() == 0:
            dashboard.close()
            print(dashboard.url, dashboard._process.pid)
        sys.stdin.read()
    """
    with start_script(tmp_path, source, shared_cluster.address) as owner:
        url, pid = owner.stdout.readline().split()
        assert request(url, "/").status == 200
        owner.kill()
        wait_for(lambda: not alive(pid), "the dashboard to end")


def test_an_admin_sees_the_work_reads_a_log_and_drains(start, gate, page):
    cluster, client = start(1, cpu=1)
    [node] = client.nodes()
    actor = client.options(name=MARKUP).actor(Counter)
    actor.add(1).result()
    job = client.jobs.submit(["printf", f"{MARKUP} \\303\\251"], folder=None)
    futures = [client.submit(gate.hold) for _ in range(3)]
    gate.wait_for(1)
    urls = []
    page.on("request", lambda sent: urls.append(sent.url))
    page.goto(cluster.dashboard())
    expect(page.locator("#waiting .why")).to_contain_text("1")
    expect(page.locator("#actors")).to_contain_text(MARKUP)
    expect(page.locator("#events")).to_contain_text(node.id)
    expect(page.locator("#legend")).to_contain_text("In use 1")
    assert "token" not in page.url
    assert not any(cluster.token in url for url in urls if "/api/" in url)

    page.get_by_label(f"Log {job.id}").click()
    expect(page.locator("#log-text")).to_have_text(f"{MARKUP} é")
    assert page.locator("main img, dialog img").count() == 0
    page.keyboard.press("Escape")

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label(f"Drain {node.id}", exact=True).click()
    page.get_by_role("button", name="Cancel").click()
    assert client.nodes()[0].state == "ready"
    page.get_by_label(f"Drain {node.id}", exact=True).click()
    page.get_by_role("button", name="Drain node").click()
    expect(page.locator("#nodes .draining")).to_be_visible()
    expect(page.locator("#chart .drains")).to_have_count(1)
    client.kill(actor)  # It cannot move, so it would hold the node.
    gate.open()
    assert [future.result() for future in futures] == [None] * 3


def test_nodes_are_searched_and_paged(standing, page):
    _, url = serve(standing)
    command = [sys.executable, "-m", "benchmarks.stand_ins", "30", "1"]
    env = os.environ | {"EBBTIDE_TOKEN": standing.token}
    root = Path(__file__).parents[1]
    with subprocess.Popen([*command, "--address", standing.address], env=env, cwd=root) as nodes:
        try:
            with standing.client() as client:
                wait_for(lambda: len(client.nodes()) == 30)
                name = client.nodes()[-1].id
            page.goto(f"{url}#token={standing.token}")
            expect(page.locator("#page")).to_contain_text("25 of 30")
            page.get_by_label("Next page").click()
            expect(page.locator("#nodes tbody tr")).to_have_count(5)
            page.get_by_label("Search nodes").fill(name.upper())
            expect(page.locator("#nodes code")).to_have_text([name])
            page.get_by_label("Search nodes").fill("nothing")
            expect(page.locator("#nodes")).to_contain_text("No node matches")
        finally:
            nodes.kill()


def test_the_head_enforces_roles_and_revocation(standing, page):
    _, url = serve(standing)
    standing.node("--cpu", "1")
    reader = standing.create_token("rita", "read-only")
    with standing.client() as client:
        [node] = wait_for(client.nodes)
        page.goto(url)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#sign-in-error")).to_contain_text("does not accept this token")
        page.get_by_label("Token").fill(reader)
        page.keyboard.press("Enter")
        expect(page.locator("#who")).to_have_text("rita (read-only)")
        page.reload()
        expect(page.locator("#nodes")).to_contain_text(node.id)
        assert page.locator("[data-drain]").count() == 0
        refusal = request(url, "/api/drain", reader, json.dumps({"node": node.id}))
        assert (refusal.status, "needs an admin" in refusal.text) == (403, True)
        assert client.nodes()[0].state == "ready"
    standing.run("token", "revoke", "rita")
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()


@pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")
def test_teams_groups_gpus_and_memory_as_all_and_as_one_team_see_them(standing, page):
    types = "".join(
        f'[[manager]]\nname = "{name}"\ncpu = 2\ngpu = {gpu}\nmemory = "2TiB"\nmax_nodes = 1\n'
        for name, gpu in (("cards", 2), ("plain", 0))
    )
    _, url = serve(standing, config=types + 'python = "/no/such/python"')
    with standing.client() as admin:
        admin.virtual_clusters.create("ml", {"cards": 1}, lend=True)
        admin.virtual_clusters.create("risk", {"plain": 1})
    mia = standing.create_token("mia", "user", "--cluster", "ml")
    with standing.client(mia) as team, team.group([{"gpu": 0.5, "memory": "512GiB"}]) as group:
        assert group.wait(PATIENCE_S)
        team.jobs.submit(["sh", "-c", "echo hi"], folder=None)
        page.goto(f"{url}#token={standing.create_token('wall', 'read-only')}")
        clusters = page.locator("#virtual_clusters tbody tr")
        expect(clusters).to_contain_text(["short of plain by 1", "cards: 1 to 1lends100none"])
        expect(page.locator("#groups tbody tr")).to_have_text(f"{group.id}miapack1 of 1ready")
        expect(page.locator("#tallies")).to_contain_text("0.5 / 2")
        expect(page.locator("#jobs .command")).to_have_text("sh -c 'echo hi'")
        assert page.locator("[data-log]").count() == 0
        page.get_by_label("Resource").select_option("gpu")
        expect(page.locator("#legend")).to_contain_text("Capacity 2In use 0.5")
        page.get_by_label("Resource").select_option("memory")
        expect(page.locator("#chart text")).to_contain_text(["512 GiB", "1.5 TiB", "2 TiB"])

        page.goto(f"{url}#token={mia}")
        expect(page.locator("#who")).to_have_text("mia (user) in ml")
        expect(page.locator("[data-log]")).to_have_count(1)
        assert not re.search("risk|plain|Launches|so far", page.locator("main").inner_text())
        drawn = "document.querySelector('#chart .used').getBBox().width"
        wait_for(lambda: page.evaluate(drawn) > 10, "the page to gather a history")


def test_the_page_says_when_it_is_stale_and_recovers(standing, page):
    head, url = serve(standing)
    page.goto(f"{url}#token={standing.token}")
    expect(page.locator("#nodes")).to_contain_text("No nodes.")
    [server] = psutil.Process(head.pid).children()
    head.send_signal(signal.SIGKILL)
    expect(page.locator("#trouble")).to_contain_text("What you see is from")
    wait_for(lambda: not alive(server.pid))
    serve(standing, urlsplit(url).netloc)
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_silent_head_is_reported_and_then_found_again(standing, monkeypatch):
    head = standing.head()

    async def ask(known):
        async with known.session(standing.token) as session:
            return await routes._answer(session.ask(list, m.GetNodes))

    async def visit():
        known = visitors.Visitors(standing.address)
        await ask(known)
        head.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(ClusterUnavailable, match="answered"):
            patch.setattr(visitors, "ANSWER_S", 0.1)
            await ask(known)
        head.send_signal(signal.SIGCONT)
        assert await ask(known) == []
        async with known.session(standing.token) as session:
            session.shutdown(wait=True)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, visit()).result()
