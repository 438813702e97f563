"""Jobs, through the commands and through Python."""

import json
import os
import signal
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import alive, all_free, wait_for

import ebbtide
from ebbtide.head import logs
from ebbtide.model.messages import MAX_LOG_BYTES

THREE = '[[manager]]\nname = "local"\ncpu = 1\nmin_nodes = 3\n'


def project(folder, source):
    (folder := folder / "project").mkdir()
    (folder / "pricing.py").write_text("def double(x): return 2 * x")
    (folder / "train.py").write_text(textwrap.dedent(source))
    return folder


def output(client, job):
    return b"".join(client.jobs.logs(job)).decode()


def test_a_job_runs_in_its_folder_with_its_arguments_and_passes_on_its_end(standing):
    standing.head(THREE)
    folder = project(
        standing.folder,
        """
        import sys, ebbtide, pricing
        with ebbtide.Client() as client:
            print(client.options(placement="spread").submit(pricing.double, 21).result())
        print(sys.argv[1:], file=sys.stderr)
        sys.exit(3)
        """,
    )
    odd = ["$(touch x); 'a b'", "--follow", "*"]
    job = standing.run("job", "submit", "--", "python", "train.py", *odd, cwd=folder).stdout.strip()
    (folder / "pricing.py").unlink()
    assert standing.run("job", "logs", "--follow", job).stdout == f"42\n{odd}\n"
    assert standing.run("job", "wait", job).returncode == 3
    [listed] = json.loads(standing.run("job", "list", "--json").stdout)
    assert (listed["id"], listed["state"], listed["exit_code"]) == (job, "failed", 3)

    (folder / "run.sh").write_text("#!/bin/sh\necho $NAME")
    (folder / "run.sh").chmod(0o755)
    job = standing.run("job", "submit", "--env", "NAME=a=b", "./run.sh", cwd=folder).stdout.strip()
    assert standing.run("job", "wait", job).returncode == 0
    assert standing.run("job", "logs", job).stdout == "a=b\n"
    job = standing.run("job", "submit", "no-such-program", cwd=folder).stdout.strip()
    missing = standing.run("job", "wait", job)
    assert missing.returncode == 127 and "no-such-program" in missing.stderr

    stranger = standing.create_token("bob")
    for command in ("logs", "stop"):
        assert "another user" in standing.run("job", command, job, token=stranger).stderr


MAKES_THINGS = """
    import os, signal, subprocess, sys, time, ebbtide
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saving") or 9))
    client = ebbtide.Client()
    actor = client.options(detached=True, name="kept").actor(dict)
    client.options(detached=True).group([{"cpu": 1}]).wait()
    client.jobs.submit(["sleep", "600"], folder=None)
    print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, len(client.nodes()))
    time.sleep(600)
    """


@pytest.mark.parametrize("ending", ["stop", "kill", "node"])
def test_a_job_cluster_and_all_that_the_job_made_end_with_it(start, tmp_path, ending):
    cluster, admin = start(3, cpu=1)
    admin.virtual_clusters.create("a", {"local": (0, 2)}, divisible=True)
    client, folder = cluster.client(virtual_cluster="a"), project(tmp_path, MAKES_THINGS)
    first = client.jobs.submit(["python", "train.py"], folder=folder, nodes={"local": 2})
    second = client.jobs.submit(["true"], folder=None)
    with pytest.raises(ebbtide.Refused, match="at most 2 local, not 3"):
        client.jobs.submit(["true"], folder=None, nodes={"local": 3})
    *pids, seen = map(
        int,
        wait_for(lambda: output(client, first).endswith("2\n") and output(client, first)).split(),
    )
    assert seen == 2 and "other jobs have 2" in client.jobs.get(second).reason

    if ending == "stop":
        assert client.jobs.stop(first).state == "stopped" and "saving" in output(client, first)
    elif ending == "kill":
        os.kill(pids[0], signal.SIGKILL)
        assert client.jobs.wait(first).exit_code == 137
    else:
        [node] = [n for n in admin.nodes() if n.id == client.jobs.get(first).node]
        os.kill(node.pid, signal.SIGKILL)
        assert "was lost" in client.jobs.wait(first).reason and output(client, first)
    assert client.jobs.wait(second).state == "succeeded"
    wait_for(lambda: not any(map(alive, pids)) and all_free(admin))
    wait_for(lambda: {node.virtual_cluster for node in admin.nodes()} == {None})
    assert not admin.status().actors and not admin.status().groups and not admin.status().jobs


def test_a_job_and_its_log_outlive_the_head_and_the_log_has_a_bound(standing, gate):
    head = standing.head(THREE)
    source = f"""
        import os, time
        print("before")
        while not os.path.exists({str(gate.opened)!r}):
            time.sleep(0.01)
        print("during")
        """
    with standing.client() as client:
        job = client.jobs.submit(["python", "train.py"], folder=project(standing.folder, source))
        flood = client.jobs.submit(["python", "-c", "print('x' * 30_000_000, 'end')"], folder=None)
        wait_for(lambda: output(client, job))
        client.jobs.wait(flood)
        head.kill()
        head.wait()
        gate.open()
        standing.head()
        assert client.jobs.wait(job).state == "succeeded"
        assert output(client, job) == "before\nduring\n"
        text = output(client, flood)
        assert "bytes were dropped" in text[:50] and text.endswith("x end\n")
        assert MAX_LOG_BYTES <= len(text) < 1.02 * MAX_LOG_BYTES


@given(st.lists(st.tuples(st.integers(0, 70_000), st.integers(0, 50))))
def test_a_log_reads_back_as_written_whatever_is_sent_twice(writes):
    whole, kept, end = bytes(range(251)) * 280 * len(writes), logs.Logs(), 0
    for size, repeated in writes:
        start = max(0, end - repeated)
        kept.append("job", start, whole[start : (end := end + size)])
    offset, data = kept.read("job", end // 2)
    assert offset == end // 2 and data == whole[offset:end][: len(data)] and bool(data) == bool(end)
