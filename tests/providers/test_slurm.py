"""The Slurm provider: on canned answers from its commands, and then on real Slurm."""

import asyncio
import contextlib
import itertools
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest
import uvloop
from support import wait_for, where

import providers
from ebbtide.hardware import measure
from ebbtide.providers import Launch, LaunchRefused, Site, Stage
from ebbtide.providers.slurm import SlurmProvider, commands, jobs
from ebbtide.providers.slurm.commands import SlurmError
from ebbtide.providers.slurm.folder import KEEP_S
from ebbtide.providers.slurm.script import job_script
from ebbtide.providers.slurm.settings import SlurmSettings
from providers.slurm_bed import SlurmBed, processes_of, slurm

TOKEN = "a secret's $(text)\n"
SLEEP = ["sleep", "600"]
REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


class Driver:
    """A provider with an owner of its own, called without a manager."""

    def __init__(self, folder, cpu=1, memory=None, **settings):
        self.folder = folder
        self.owner = f"{'t' * 38}-{secrets.token_hex(4)}"  # As long as an owner can be.
        site = Site(self.owner, cpu, memory=memory)
        self.provider = SlurmProvider(SlurmSettings(folder=folder, **settings), site)
        self._numbers = itertools.count(1)

    def launch(self, command=SLEEP, node=None, again=False):
        node = node or f"{self.owner}-{next(self._numbers)}"
        asyncio.run(self.provider.launch(Launch(node, command, {"EBBTIDE_TOKEN": TOKEN}, again)))
        return node

    def list(self):
        return asyncio.run(self.provider.list())

    def stop(self, node):
        asyncio.run(self.provider.stop(node))

    def reach(self, node, stage, reason=""):
        def sighted():
            sighting = self.list()[node]
            return sighting.stage is stage and reason in sighting.reason and sighting

        return wait_for(sighted, f"{node} to be {stage} {reason}").reason

    def files(self):
        return sorted(file.suffix for file in self.folder.iterdir())


# Settings


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"time_limit": "30"}, "HOURS:MM:SS"),
        ({"time_limit": "4:00"}, "HOURS:MM:SS"),
        ({"cluster": "a,b"}, "one cluster"),
        ({"poll_interval": 0}, "above 0"),
        ({"sbatch_options": ["-p main"]}, "--name=value"),
        ({"sbatch_options": ["--mem 4G"]}, "--name=value"),
        ({"sbatch_options": ["--job=mine"]}, "cannot hold --job-name"),
        ({"sbatch_options": ["--array=1-3"]}, "cannot hold --array"),
        ({"sbatch_options": ["--clusters=b"]}, "set `cluster`"),
        ({"folder": Path("a\\b")}, "backslash"),
    ],
)
def test_bad_settings_are_explained(table, complaint):
    with pytest.raises(ValueError, match=complaint):
        SlurmSettings(**table)


def test_request_rounds_up_and_yields_to_the_users_own_terms():
    def request(*options):
        site = Site("a-b", cpu=1.5, gpu=0.5, memory=2**30 + 1)
        return SlurmSettings(sbatch_options=list(options)).request(site)[2:]

    ours = ["--cpus-per-task=2", "--mem=1025M", "--gpus-per-node=1"]
    others = ["--gres=scratch:1", "--time-min=5", "--wait-all-nodes=1", "--mem-bind=local"]
    assert request(*others) == ours + others
    same_needs = ["--mem-per-cpu=1G", "--gres=gpu:a100:1"]
    assert request(*same_needs) == ours[:1] + same_needs


@pytest.mark.parametrize(
    ("granted", "mebibytes"),
    [
        ({"MEM_PER_NODE": "100", "CPUS_ON_NODE": "2"}, 100),
        ({"MEM_PER_CPU": "100", "CPUS_ON_NODE": "2"}, 200),
        ({"MEM_PER_GPU": "50", "GPUS_ON_NODE": "3", "CPUS_ON_NODE": "2"}, 150),
        ({"MEM_PER_NODE": "0", "CPUS_ON_NODE": "2"}, None),  # All of it.
        ({"MEM_PER_NODE": "lots", "CPUS_ON_NODE": "2"}, None),
        ({"MEM_PER_NODE": "100"}, None),  # The shell of `salloc`, on the login host.
    ],
)
def test_a_node_offers_no_more_memory_than_its_job_has(tmp_path, monkeypatch, granted, mebibytes):
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": n for name, n in granted.items()})
    expected = mebibytes * 2**20 if mebibytes else measure.physical_memory()
    assert measure.usable_memory(measure.Cgroups(tmp_path)) == expected


# Listings


@pytest.mark.parametrize(
    ("state", "reason", "stage"),
    [
        ("PENDING", "Priority", Stage.QUEUED),
        ("PENDING", "QOSMaxJobsPerUserLimit", Stage.QUEUED),
        ("PENDING", "AssocGrpCpuLimit", Stage.QUEUED),
        ("PENDING", "ReqNodeNotAvail, UnavailableNodes:n[1-4]", Stage.QUEUED),
        ("CONFIGURING", "None", Stage.QUEUED),
        ("PENDING", "QOSMaxWallDurationPerJobLimit", Stage.BLOCKED),
        ("PENDING", "AssocMaxMemPerNode", Stage.BLOCKED),
        ("PENDING", "QOSMinGRES", Stage.BLOCKED),
        ("PENDING", "DependencyNeverSatisfied", Stage.BLOCKED),
        ("PENDING", "launch failed requeued held", Stage.BLOCKED),
        ("REQUEUE_HOLD", "None", Stage.BLOCKED),
        ("SUSPENDED", "None", Stage.RUNNING),
        ("A_NEW_WORD", "None", Stage.RUNNING),
        ("COMPLETING", "None", Stage.LEAVING),
        ("NODE_FAIL", "NodeDown", Stage.ENDED),
        ("OUT_OF_MEMORY", "OutOfMemory", Stage.ENDED),
    ],
)
def test_stage(state, reason, stage):
    job = jobs.parse(f"a-b-1|7|{state}|0|main|N/A|{reason}\n", Site("a-b", 1).owns)["a-b-1"]
    assert job.sighting().stage is stage
    assert state in job.sighting().reason


@pytest.mark.parametrize(
    ("exit_code", "ending"),
    [
        ("768", "it exited with code 3"),
        ("3:0", "it exited with code 3"),
        ("0:9", "it was killed by SIGKILL"),
        ("N/A", "NonZeroExitCode"),
        ("4294967294", "NonZeroExitCode"),
    ],
)
def test_exit_codes_as_each_release_writes_them(exit_code, ending):
    job = jobs.Job("", "7", "FAILED", exit_code, "main", "N/A", "NonZeroExitCode")
    assert job.sighting().reason == f"job 7 is FAILED ({ending})"


def test_a_job_that_one_of_its_partitions_cannot_take_may_yet_start():
    assert jobs.Job("", "7", "PENDING", "0", "a,b", "N/A", "PartitionConfig").stage is Stage.QUEUED


@pytest.mark.parametrize("order", [1, -1])
def test_a_live_job_outranks_an_ended_one_of_its_name(order):
    lines = ["a-b-1|7|FAILED|256|main|N/A|NonZeroExitCode", "a-b-1|8|PENDING|0|main|N/A|Priority"]
    assert jobs.parse("\n".join(lines[::order]), Site("a-b", 1).owns)["a-b-1"].id == "8"


# Commands that misbehave


@pytest.fixture
def canned(tmp_path, monkeypatch):
    """Puts shell scripts in the place of Slurm's commands, and none of the real ones on PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for tool in ("date", "rm", "sleep"):
        (folder / tool).symlink_to(f"/bin/{tool}")
    monkeypatch.setenv("PATH", str(folder))

    def can(program, body):
        (folder / program).write_text(f"#!/bin/sh\n{body}\n")
        (folder / program).chmod(0o700)

    return can


@pytest.mark.parametrize(
    "failure",
    [
        "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1",
        "echo 'sbatch: error: Zero Bytes were transmitted or received' >&2; exit 1",
        "echo 'a message from the site' >&2; kill -9 $$",
    ],
)
def test_an_sbatch_with_no_answer_is_no_refusal(tmp_path, canned, failure):
    canned("sbatch", failure)
    driver = Driver(tmp_path / "jobs")
    with pytest.raises(SlurmError):
        driver.launch()
    assert driver.files() == [".token"]  # The job may exist, and need it.


def test_without_slurm_a_launch_is_refused(tmp_path, canned):
    with pytest.raises(LaunchRefused, match="sbatch is not on PATH"):
        Driver(tmp_path / "jobs").launch()


def test_a_failed_listing_is_not_an_empty_one(tmp_path, canned):
    driver = Driver(tmp_path)
    canned("squeue", "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1")
    with pytest.raises(SlurmError, match="Unable to contact"):
        driver.list()
    canned("squeue", f"echo {driver.owner}-1")
    with pytest.raises(ValueError, match="cannot read"):
        driver.list()


def test_a_call_that_is_timed_out_leaves_no_process(tmp_path, canned):
    pid = tmp_path / "pid"
    canned("squeue", f"echo $$ >{pid}; exec sleep 600")

    async def give_up():
        listing = asyncio.create_task(Driver(tmp_path).provider.list())
        await asyncio.to_thread(wait_for, lambda: pid.exists() and pid.read_text())
        listing.cancel()
        await asyncio.wait([listing])

    asyncio.run(give_up())
    assert not Path("/proc", pid.read_text().strip()).exists()


def test_each_operation_is_one_command_to_the_chosen_cluster(tmp_path, canned):
    calls = tmp_path / "calls"
    for program in ("sbatch", "squeue", "scancel"):
        canned(program, f"echo {program} $1 >>{calls}; echo 'CLUSTER: far'")
    driver = Driver(tmp_path / "jobs", cluster="far")
    node = driver.launch()
    assert driver.list() == {}
    driver.stop(node)
    expected = [f"{program} --clusters=far" for program in ("sbatch", "squeue", "scancel")]
    assert calls.read_text().splitlines() == expected


def test_a_folder_that_others_can_write_to_is_refused(tmp_path, canned):
    driver = Driver(tmp_path / "jobs")
    driver.folder.mkdir()
    driver.folder.chmod(0o775)
    with pytest.raises(LaunchRefused, match="writable by nobody else"):
        driver.launch()
    assert driver.files() == []


def test_listing_sweeps_only_its_own_old_files_with_no_job(tmp_path, canned):
    canned("sbatch", "true")
    driver = Driver(tmp_path / "jobs")
    lost, queued, new = (driver.launch() for _ in range(3))
    foreign = driver.launch(node="another-cluster-1")
    for node in (lost, queued, foreign):
        os.utime(driver.folder / f"{node}.token", (0, time.time() - KEEP_S[".token"] - 1))
    for node, age in ((lost, KEEP_S[".log"] + 1), (new, KEEP_S[".token"] + 1)):
        (driver.folder / f"{node}.log").touch()
        os.utime(driver.folder / f"{node}.log", (0, time.time() - age))
    canned("squeue", f"echo '{queued}|7|PENDING|0|main|N/A|Priority'")
    driver.list()
    assert {file.stem for file in driver.folder.iterdir()} == {queued, new, foreign}
    assert driver.files() == [".log", ".token", ".token", ".token"]


# The job script


def run_job(folder, env=(), **settings):
    (folder / "token").write_text("EBBTIDE_TOKEN=hush\0")
    script = job_script([sys.executable, "-c", REPORT], SlurmSettings(**settings), folder / "token")
    return subprocess.run(
        ["/bin/bash", "-c", script], env=os.environ | dict(env), capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("squeue", "limit", "seconds"),
    [
        ("echo 9:08", None, 548),
        ("echo 08:09:08", "9:00:00", 29348),
        ("echo 2-00:00:09", None, 172809),
        ("echo 0:00", None, 0),
        ("echo UNLIMITED", None, None),
        ("exit 1", "1-2:00:00", 93600),
        ("exit 1", "0:00:00", None),
        ("exit 1", None, None),
    ],
)
def test_time_left(tmp_path, canned, squeue, limit, seconds):
    canned("squeue", squeue)
    left = json.loads(run_job(tmp_path, time_limit=limit).stdout)[1].get("EBBTIDE_TIME_LEFT")
    assert left is None if seconds is None else seconds - 30 <= int(left) <= seconds


def test_time_left_uses_slurms_variable_and_counts_the_setup(tmp_path, canned):
    end = {"SLURM_JOB_END_TIME": str(int(time.time()) + 1000)}
    job = run_job(tmp_path, end, setup=["SECONDS=$((SECONDS + 400))"])
    assert 570 <= int(json.loads(job.stdout)[1]["EBBTIDE_TIME_LEFT"]) <= 601
    assert job.stderr == ""  # There is no squeue here to ask.


def test_strict_and_traced_setup_neither_breaks_the_job_nor_logs_the_token(tmp_path, canned):
    canned("squeue", "echo UNLIMITED")
    job = run_job(tmp_path, setup=["set -eux", "export A=1\r\nexport B=2 # A remark"])
    assert json.loads(job.stdout)[1].items() >= {("A", "1"), ("B", "2"), ("EBBTIDE_TOKEN", "hush")}
    assert "export A=1" in job.stderr and "hush" not in job.stderr


# Real Slurm


@pytest.fixture
def bed(tmp_path):
    providers.require(SlurmBed)
    bed = SlurmBed(tmp_path)
    yield bed
    bed.close()


def test_a_job_gets_its_text_intact_and_nothing_of_the_managers(bed, monkeypatch):
    stray = {
        "SBATCH_PARTITION": "closed",
        "SQUEUE_PARTITION": "closed",
        "SLURM_JOB_END_TIME": "1",
        "EBBTIDE_STORE": "postgresql://with-a-password",
    }
    for name, text in stray.items():
        monkeypatch.setenv(name, text)
    driver = Driver(bed.folder / "100%j 'odd'", 2, 2**28, setup=["export LOADED=yes"])
    words = ["$(exit) `x` 'a\"\n#SBATCH --hold\n", "é", ""]
    node = driver.launch([sys.executable, "-c", REPORT, *words])
    driver.reach(node, Stage.ENDED, "COMPLETED")
    argv, env = json.loads((driver.folder / f"{node}.log").read_text())
    assert argv == words
    assert (env["EBBTIDE_TOKEN"], env["LOADED"]) == (TOKEN, "yes")
    assert (env["SLURM_CPUS_PER_TASK"], env["SLURM_MEM_PER_NODE"]) == ("2", "256")
    assert not env.keys() & {*stray, "EBBTIDE_TIME_LEFT"}
    assert driver.files() == [".log"]


def test_a_queued_job_shows_no_secret_and_its_stop_leaves_nothing(bed, monkeypatch):
    driver = Driver(
        bed.folder / "jobs", partition="stalled", account="lab", time_limit="1-02:00:00"
    )
    node = driver.launch()
    job = driver.reach(node, Stage.QUEUED, "PartitionDown").split()[1]
    record = slurm("scontrol", "show", "job", job)
    assert {"Requeue=0", "Account=lab", "TimeLimit=1-02:00:00"} <= set(record.split())
    assert "secret's" not in record + slurm("scontrol", "write", "batch_script", job, "-")
    assert (driver.folder / f"{node}.token").stat().st_mode & 0o777 == 0o600
    with monkeypatch.context() as patch:
        patch.setenv("SCANCEL_PARTITION", "closed")
        driver.stop(node)
    driver.reach(node, Stage.ENDED, "CANCELLED")
    driver.stop(node)
    driver.stop(f"{driver.owner}-99")
    assert driver.files() == bed.held() == []


def test_the_partitions_default_limit_is_the_time_left(bed):
    driver = Driver(bed.folder / "jobs", partition="short")
    node = driver.launch(["printenv", "EBBTIDE_TIME_LEFT"])
    driver.reach(node, Stage.ENDED, "COMPLETED")
    assert 30 <= int((driver.folder / f"{node}.log").read_text()) <= 60


def test_other_jobs_are_neither_listed_nor_stopped(bed):
    bed.stall(True)
    driver = Driver(bed.folder / "jobs")
    node = driver.launch()
    others = [f"{node}0x", f"x{node}", "a|b", Driver(driver.folder).launch()]
    for name in others[:-1]:
        slurm("sbatch", f"--job-name={name}", "--wrap=true")
    assert list(driver.list()) == [node]
    driver.stop(node)
    assert sorted(bed.held()) == sorted(others)


def test_a_repeated_launch_finds_its_job(bed):
    bed.stall(True)
    driver = Driver(bed.folder / "jobs")
    node = driver.launch(again=True)
    driver.launch(node=node, again=True)
    assert bed.held() == [node]


def test_two_jobs_of_one_name_are_one_node_and_are_stopped_together(bed):
    driver = Driver(bed.folder / "jobs")
    node = driver.launch()
    bed.stall(True)
    driver.launch(node=node)
    doomed = slurm("sbatch", "--parsable", f"--job-name={node}", "--wrap=true").strip()
    slurm("scancel", doomed)
    driver.reach(node, Stage.RUNNING)
    assert bed.held() == [node, node]
    driver.stop(node)
    driver.reach(node, Stage.ENDED)
    assert bed.held() == []


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"cpu": 99}, "PartitionConfig"),
        ({"partition": "short", "time_limit": "1:00:00"}, "(Partition"),  # Either of two reasons.
        ({"sbatch_options": ["--hold"]}, "JobHeldUser"),
    ],
)
def test_a_job_that_can_never_start_is_blocked(bed, settings, reason):
    driver = Driver(bed.folder / "jobs", **settings)
    assert reason in driver.reach(driver.launch(), Stage.BLOCKED)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"partition": "nowhere"}, "[Ii]nvalid partition"),
        ({"constraint": "magic"}, "Invalid feature"),
        ({"memory": 2**50}, "node configuration is not available"),
        ({"sbatch_options": ["--nonsense"]}, "unrecognized option"),
    ],
)
def test_a_refusal_is_in_slurms_words_and_check_foresees_it(bed, settings, reason):
    driver = Driver(bed.folder / "jobs", **settings)
    with pytest.raises(SlurmError, match=reason):
        asyncio.run(driver.provider.check())
    with pytest.raises(LaunchRefused, match=reason):
        driver.launch()
    assert driver.files() == bed.held() == []


def test_an_option_that_lacks_its_value_does_not_take_one_of_ours(bed):
    bed.stall(True)
    driver = Driver(bed.folder / "jobs", sbatch_options=["--comment"])
    with contextlib.suppress(SlurmError):
        asyncio.run(driver.provider.check())
    with contextlib.suppress(LaunchRefused):
        driver.launch()
    assert bed.held() == []


def test_a_failed_setup_is_reported_with_its_last_words(bed):
    driver = Driver(bed.folder / "jobs", setup=["modul load python", "echo went on"])
    node = driver.launch()
    reason = driver.reach(node, Stage.ENDED)
    assert "exited with code 127" in reason and "modul: command not found" in reason
    driver.stop(node)
    assert driver.files() == [".log"]


def test_a_job_whose_token_is_gone_starts_no_node(bed):
    driver = Driver(bed.folder / "jobs", sbatch_options=["--hold"])
    node = driver.launch()
    (driver.folder / f"{node}.token").unlink()
    slurm("scontrol", "release", f"jobname={node}")
    assert "has started before, or was stopped" in driver.reach(node, Stage.ENDED)


def test_a_job_in_its_grace_time_is_leaving(bed):
    driver = Driver(bed.folder / "jobs", cpu=8, sbatch_options=["--nodelist=one"])
    node = driver.launch()
    wait_for(lambda: processes_of(node), "the job to start")
    slurm("sbatch", "--partition=urgent", "--nodelist=one", "--output=/dev/null", "--wrap=true")
    assert "preempted" in driver.reach(node, Stage.LEAVING)


# With a head


def start_head(standing, bed, manager="", table=""):
    kind = f'name = "batch"\nprovider = "slurm"\ncpu = 1\n{manager}'
    standing.head(f"[[manager]]\n{kind}\n{bed.settings()}{table}")


@pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")
def test_a_blocked_job_is_cancelled_and_explained(bed, standing):
    start_head(standing, bed, table='sbatch_options = ["--cpus-per-task=99"]')
    with standing.client() as client:
        future = client.submit(where)
        wait_for(lambda: "PartitionConfig" in client.why(future), "Slurm's reason")
        client.cancel(future)
        wait_for(lambda: not bed.held(), "the job to be cancelled")


def test_with_no_memory_declared_a_node_offers_slurms_default(bed, standing):
    start_head(standing, bed, "min_nodes = 1")
    with standing.client() as client:
        [node] = wait_for(client.nodes, "the node")
        assert node.total["memory"] == 2**30  # The testbed's DefMemPerCPU.


def test_an_idle_nodes_job_ends_without_being_killed(bed, standing):
    start_head(standing, bed, "idle_timeout = 0.2")
    with standing.client() as client:
        node = client.submit(where).result()
        # The testbed's KillWait is longer than this waits.
        wait_for(lambda: not bed.held() and not processes_of(node), "the job to end")
    assert not list(bed.folder.glob("jobs/*.token"))


def test_a_node_is_drained_and_replaced_before_its_time_limit(bed, standing, gate):
    def work(number):
        gate.note(number)
        time.sleep(0.5)
        return where()

    start_head(standing, bed, "max_nodes = 1", 'partition = "short"')
    with standing.client() as client:
        # Two at a time, so that there is always one running and one queued behind it.
        futures = [client.submit(work, number) for number in range(2)]
        first = futures[0].result()
        while futures[-2].result() == first:
            futures.append(client.submit(work, len(futures)))
        futures[-1].result()
    assert gate.names == sorted(map(str, range(len(futures))))
    state, used = slurm("squeue", "-ah", "--states=all", f"--name={first}", "-o%T %M").split()
    assert state in ("COMPLETED", "CANCELLED") and used.startswith("0:")


def test_a_command_may_end_before_it_has_read_its_input():
    async def run_many():
        runs = (commands.run("echo", str(n), stdin="unread" * (n % 2)) for n in range(100))
        return await asyncio.gather(*runs)

    assert uvloop.run(run_many()) == [f"{n}\n" for n in range(100)]
