"""The ECS provider by itself, against moto and against the fake."""

import asyncio
import contextlib
import json
import os
import re
import threading
from pathlib import Path

import msgspec
import pytest

boto3 = pytest.importorskip("boto3")

from botocore.exceptions import ClientError, NoCredentialsError  # noqa: E402

from ebbtide.model.provision import TRIAL_TOKEN_VARIABLE  # noqa: E402
from ebbtide.providers import Launch, LaunchRefused, Site, Stage, Throttled  # noqa: E402
from ebbtide.providers.ecs import EcsProvider, roster  # noqa: E402
from providers import ecs_fake  # noqa: E402
from providers.ecs_fake import FakeEcs, Fault, node_definition  # noqa: E402

GIB = 2**30
OWNER = "batch-c0ffee"
NODE = f"{OWNER}-1"
TOKEN = "launch-s3cret"
EC2 = {"capacity": "ec2"}
NO_LAG = {"listing_lag": 1e-9}
BOOM = Fault("ServerException", "Service Unavailable.", status=500)
SLOW_DOWN = Fault("ThrottlingException", "Rate exceeded")
DENIED = Fault("AccessDeniedException", "not authorized to perform: ecs:RunTask")


def build(table, **site):
    site = Site(**{"owner": OWNER, "cpu": 1} | site)
    return EcsProvider(msgspec.convert(table, EcsProvider.Settings), site)


class Driver:
    """Calls a provider and waits for the answer."""

    def __init__(self, provider):
        self.provider = provider

    def launch(self, node=NODE, command=("python3", "-c", "pass"), again=False):
        launch = Launch(node, [*command], {"EBBTIDE_TOKEN": TOKEN}, again)
        asyncio.run(self.provider.launch(launch))

    def list(self):
        return asyncio.run(self.provider.list())

    def stages(self):
        return {node: sighting.stage for node, sighting in self.list().items()}

    def stop(self, node=NODE):
        asyncio.run(self.provider.stop(node))

    def check(self):
        asyncio.run(self.provider.check())

    def close(self):
        asyncio.run(self.provider.close())


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in ecs_fake.ENV.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def fake():
    with contextlib.closing(FakeEcs(limits={})) as fake:
        yield fake


@pytest.fixture
def drive():
    with contextlib.ExitStack() as stack:
        yield lambda provider: stack.enter_context(contextlib.closing(Driver(provider)))


@pytest.fixture
def connect(fake, drive):
    """A new provider, as after a restart."""
    return lambda settings={}, **site: drive(build(fake.settings(**settings), **site))


def only_task(fake):
    (task,) = fake.tasks.values()
    return task


def plant(fake, node, owner=OWNER, **fields):
    """A task that some earlier process launched."""
    override = {"name": "node", "environment": [{"name": "EBBTIDE_NODE_ID", "value": node}]}
    request = {"taskDefinition": ecs_fake.FAMILY, "startedBy": owner}
    task = ecs_fake.Task(request | {"overrides": {"containerOverrides": [override]}})
    task.fields |= fields
    fake.tasks[task.arn] = task
    return task


# Settings

TABLE = {"cluster": "tide", "task_definition": "node", "subnets": ["subnet-1"]}


@pytest.mark.parametrize(
    ("settings", "site", "complaint"),
    [
        ({}, {"cpu": 3, "memory": 8 * GIB}, 'nearest is cpu = 4, memory = "8GiB"'),
        ({}, {"cpu": 4, "memory": 4 * GIB}, 'nearest is cpu = 4, memory = "8GiB"'),
        ({}, {"cpu": 8, "memory": 33 * GIB}, 'nearest is cpu = 8, memory = "32GiB"'),
        ({}, {"cpu": 1, "memory": 4 * 10**9}, 'nearest is cpu = 1, memory = "4GiB"'),
        ({}, {"cpu": 64}, 'cpu = 64; the nearest is cpu = 16, memory = "32GiB"'),
        ({}, {"cpu": 0.1}, 'nearest is cpu = 0.25, memory = "0.5GiB"'),
        ({}, {"gpu": 1}, "Fargate has no GPUs"),
        (EC2, {"gpu": 0.5}, "whole GPUs"),
        (EC2, {"cpu": 200}, "from 0.125 to 192"),
        ({"subnets": []}, {}, "Fargate needs subnets"),
        ({"subnets": ["s"] * 17}, {}, "at most 16 subnets"),
        (EC2 | {"subnets": [], "security_groups": ["sg-1"]}, {}, "needs subnets"),
        (EC2 | {"public_ip": True}, {}, "only on Fargate"),
        ({"capacity_provider": "asg"}, {}, 'needs capacity = "ec2"'),
        ({"capacity": "spot"}, {}, "capacity"),
        ({"cluster": ""}, {}, "cluster must not be empty"),
        ({"list_every": 0}, {}, "list_every must be"),
        ({"listing_lag": float("nan")}, {}, "listing_lag must be"),
        ({"endpoint_url": "localhost:4566"}, {}, "endpoint_url must start with"),
        ({"subnet": "s"}, {}, "unknown field `subnet`"),
    ],
)
def test_bad_settings_name_their_cause(settings, site, complaint):
    with pytest.raises((ValueError, msgspec.ValidationError), match=re.escape(complaint)):
        build(TABLE | settings, **site)


@pytest.mark.parametrize(
    ("settings", "site", "size"),
    [
        ({}, {"cpu": 0.25, "memory": GIB // 2}, {"cpu": "256", "memory": "512"}),
        ({}, {"cpu": 16, "memory": 120 * GIB}, {"cpu": "16384", "memory": "122880"}),
        ({}, {"cpu": 4}, {"cpu": "4096", "memory": "8192"}),
        (EC2, {"cpu": 3, "memory": 10**9}, {"cpu": "3072", "memory": "954"}),
        (EC2, {"cpu": 3}, {"cpu": "3072"}),
    ],
)
def test_the_task_has_the_size_of_the_node(fake, connect, settings, site, size):
    connect(settings, **site).launch()
    overrides = only_task(fake).request["overrides"]
    assert {key: overrides[key] for key in overrides.keys() & {"cpu", "memory"}} == size


def test_the_cadence_keeps_to_the_published_limits():
    fargate, ec2 = build(TABLE).cadence, build(TABLE | EC2).cadence
    assert (fargate.burst, fargate.calls_per_s) == ecs_fake.LIMITS["fargate calls"]
    assert (ec2.burst, ec2.calls_per_s) == ecs_fake.LIMITS["modify"]
    large = build(TABLE | {"list_every": 1}, max_nodes=3000).cadence
    assert 60 / min(large.list_every_s, large.list_gap_s) < ecs_fake.LIMITS["read"][1]


# Launching


@pytest.mark.parametrize(
    ("settings", "launch_type", "capacity_provider"),
    [
        ({}, "FARGATE", None),
        ({"capacity": "fargate-spot"}, None, "FARGATE_SPOT"),
        (EC2, "EC2", None),
        (EC2 | {"capacity_provider": "asg"}, None, "asg"),
    ],
)
def test_each_kind_of_capacity(fake, connect, settings, launch_type, capacity_provider):
    connect(settings).launch()
    request = only_task(fake).request
    assert (request["clientToken"], request["startedBy"]) == (NODE, OWNER)
    assert request.get("launchType") == launch_type
    (strategy,) = request.get("capacityProviderStrategy", [{}])
    assert strategy.get("capacityProvider") == capacity_provider


def test_network_tags_and_text_arrive_as_written(fake, connect):
    command = ["python3", "$(reboot) `x` 'é' \"\\\n"]
    settings = {"security_groups": ["sg-1"], "public_ip": True, "tags": {"team": "risk"}}
    connect(settings).launch(command=command)
    request = only_task(fake).request
    assert request["overrides"]["containerOverrides"][0]["command"] == command
    assert request["tags"] == [{"key": "team", "value": "risk"}]
    assert request["networkConfiguration"]["awsvpcConfiguration"] == {
        "subnets": fake.settings()["subnets"],
        "securityGroups": ["sg-1"],
        "assignPublicIp": "ENABLED",
    }


def test_gpus_are_reserved(fake, connect):
    connect(EC2, gpu=2.0).launch()
    (container,) = only_task(fake).request["overrides"]["containerOverrides"]
    assert container["resourceRequirements"] == [{"type": "GPU", "value": "2"}]


def test_only_a_trial_sends_its_token(fake, connect):
    connect().launch()
    assert TOKEN not in json.dumps(only_task(fake).request)
    fake.tasks.clear()
    connect(trial=True).launch(f"{OWNER}-2")
    (container,) = only_task(fake).request["overrides"]["containerOverrides"]
    assert {"name": TRIAL_TOKEN_VARIABLE, "value": TOKEN} in container["environment"]


def test_overrides_may_take_8192_characters_and_no_more(fake, connect):
    ecs = connect()
    ecs.launch(command=[""])
    room = 8192 - len(json.dumps(only_task(fake).request["overrides"], separators=(",", ":")))
    ecs.launch(f"{OWNER}-2", ["x" * room])
    with pytest.raises(LaunchRefused, match="take 8193 characters, and ECS allows 8192"):
        ecs.launch(f"{OWNER}-3", ["x" * (room + 1)])
    assert len(fake.calls) == len(fake.tasks) == 2


@pytest.mark.parametrize("settings", [{}, {"tags": {"changed": "since"}}])
def test_a_launch_whose_reply_was_lost_starts_one_task(fake, connect, settings):
    fake.lagging, fake.after = True, {"RunTask": [BOOM]}
    with pytest.raises(ClientError, match="ServerException"):
        connect().launch()
    assert len(fake.calls) == 1  # botocore did not retry.
    successor = connect(settings)
    successor.launch(again=True)
    assert successor.stages() == {NODE: Stage.QUEUED}
    only_task(fake).hidden = False
    successor.stop()
    assert only_task(fake).ended


def test_a_listed_node_is_not_launched_again_when_its_token_has_expired(fake, connect):
    plant(fake, NODE)
    ecs = connect()
    ecs.list()
    ecs.launch(again=True)
    assert len(fake.tasks) == 1


def test_failures_in_a_good_reply_are_a_refusal(fake, connect):
    fake.failures = [{"reason": "RESOURCE:MEMORY", "detail": "on i-1"}, {"reason": "AGENT"}]
    ecs = connect(EC2)
    with pytest.raises(LaunchRefused, match="RESOURCE:MEMORY: on i-1; AGENT"):
        ecs.launch()
    assert ecs.list() == {}


@pytest.mark.parametrize("fault", [DENIED, Fault("ClientException", "Tasks provisioning limit")])
def test_an_error_is_a_refusal_only_at_the_first_attempt(fake, connect, fault):
    fake.before = {"RunTask": [fault, fault]}
    with pytest.raises(LaunchRefused, match=fault.body["message"]):
        connect().launch()
    with pytest.raises(ClientError, match=fault.body["message"]):
        connect().launch(again=True)


def test_credentials_are_looked_for_until_there_are_some(fake, connect, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    ecs = connect()
    with pytest.raises(NoCredentialsError):
        ecs.check()
    with pytest.raises(LaunchRefused, match="credentials"):
        ecs.launch()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    assert ecs.list() == {}


@pytest.mark.parametrize(
    ("operation", "call"),
    [
        ("RunTask", lambda ecs: ecs.launch(f"{OWNER}-2")),
        ("ListTasks", Driver.list),
        ("DescribeTasks", Driver.list),
        ("StopTask", Driver.stop),
    ],
)
def test_throttling_is_left_to_the_manager(fake, connect, operation, call):
    ecs = connect()
    ecs.launch()
    fake.before = {operation: [SLOW_DOWN]}
    with pytest.raises(Throttled):
        call(ecs)
    assert fake.calls[-1].error == "ThrottlingException"


def test_a_slow_call_does_not_block_the_loop(fake, connect):
    ecs, reached, loop_ran = connect(), threading.Event(), threading.Event()
    answer = fake.list_tasks

    def slow_answer(request):
        reached.set()
        assert loop_ran.wait(30)
        return answer(request)

    async def main():
        listing = asyncio.create_task(ecs.provider.list())
        await asyncio.to_thread(reached.wait, 30)
        loop_ran.set()
        return await listing

    fake.list_tasks = slow_answer
    assert asyncio.run(main()) == {}


# Listing

STOPPING = {"desiredStatus": "STOPPED"}
BAD_IMAGE = STOPPING | {"stopCode": "TaskFailedToStart", "stoppedReason": "CannotPullContainer"}
OUT_OF_MEMORY = {"containers": [{"name": "node", "reason": "OutOfMemoryError", "exitCode": 137}]}


@pytest.mark.parametrize(
    ("status", "fields", "stage", "reason"),
    [
        ("PROVISIONING", {}, Stage.QUEUED, "PROVISIONING"),
        ("PENDING", {}, Stage.QUEUED, "PENDING"),
        ("ACTIVATING", {}, Stage.QUEUED, "ACTIVATING"),
        ("RUNNING", {}, Stage.RUNNING, ""),
        ("NEVER_HEARD_OF", {}, Stage.RUNNING, ""),
        ("RUNNING", STOPPING | {"stopCode": "SpotInterruption"}, Stage.LEAVING, "SpotInterruption"),
        ("RUNNING", {"stopCode": "TerminationNotice"}, Stage.LEAVING, "TerminationNotice"),
        ("DEPROVISIONING", STOPPING, Stage.LEAVING, ""),
        ("DEPROVISIONING", BAD_IMAGE, Stage.BLOCKED, "CannotPullContainer"),
        ("STOPPED", BAD_IMAGE, Stage.ENDED, "TaskFailedToStart; CannotPullContainer"),
        ("STOPPED", STOPPING | OUT_OF_MEMORY, Stage.ENDED, "Error; node exited with 137"),
        ("DELETED", STOPPING, Stage.ENDED, ""),
    ],
)
def test_states_before_and_after_a_restart(fake, connect, status, fields, stage, reason):
    ecs = connect()
    ecs.launch()
    ecs.list()
    only_task(fake).fields |= fields | {"lastStatus": status}
    for sighting in (ecs.list()[NODE], connect().list()[NODE]):
        assert sighting.stage is stage and reason in sighting.reason


def test_short_and_empty_pages_are_followed(fake, connect):
    nodes = {f"{OWNER}-{number}" for number in range(250)}
    for node in nodes:
        plant(fake, node)
    fake.page_sizes = [7, 0, 100]
    assert connect().list().keys() == nodes


@pytest.mark.parametrize("operation", ["ListTasks", "DescribeTasks"])
def test_a_listing_is_whole_or_raises(fake, connect, operation):
    for number in range(150):
        plant(fake, f"{OWNER}-{number}")
    fake.before = {operation: [None, BOOM]}
    ecs = connect()
    with pytest.raises(ClientError):
        ecs.list()
    assert len(ecs.list()) == 150


def test_a_task_that_cannot_be_described_is_not_gone(fake, connect):
    ecs = connect(NO_LAG)
    ecs.launch()
    failure = {"arn": only_task(fake).arn, "reason": "INTERNAL"}
    fake.describe_tasks = lambda _: {"tasks": [], "failures": [failure]}
    with pytest.raises(RuntimeError, match="INTERNAL"):
        ecs.list()


def test_a_wrong_cluster_is_no_empty_listing(connect):
    with pytest.raises(ClientError, match="Cluster not found"):
        connect({"cluster": "typo"}).list()


def test_missing_means_gone_only_after_the_lag(fake, connect):
    patient, hasty = connect(), connect(NO_LAG)
    patient.launch()
    only_task(fake).fields["lastStatus"] = "RUNNING"
    assert patient.stages() == hasty.stages() == {NODE: Stage.RUNNING}
    only_task(fake).hidden = True
    assert (patient.stages(), hasty.stages()) == ({NODE: Stage.RUNNING}, {})


def test_tasks_of_others_are_left_alone(fake, connect):
    others = [
        plant(fake, "batch-other-1", owner="batch-other"),
        plant(fake, NODE, owner="somebody", **STOPPING),
        plant(fake, f"{OWNER}-x-1"),
        plant(fake, ""),
    ]
    del others[-1].request["overrides"]
    ecs = connect()
    assert ecs.list() == {}
    for node in ("batch-other-1", NODE, f"{OWNER}-x-1", ""):
        ecs.stop(node)
    assert fake.live() == others


def test_the_search_for_stopping_tasks_survives_throttling_and_runs_once(fake, connect):
    for number in range(450):
        plant(fake, f"{OWNER}-{number}", lastStatus="STOPPED", **STOPPING)
    ecs = connect()
    for _ in range(2):
        fake.before = {"ListTasks": [None, None, None, SLOW_DOWN]}
        with pytest.raises(Throttled):
            ecs.list()
    assert len(ecs.list()) == 450
    assert len(fake.accepted("DescribeTasks")) == 5
    fake.calls.clear()
    assert len(ecs.list()) == 450
    assert [call.request.get("startedBy") for call in fake.calls] == [OWNER]


@pytest.mark.parametrize(
    "name", ["ebbtide-node:7", f"{ecs_fake.ARN}:task-definition/ebbtide-node:7"]
)
def test_stopping_tasks_of_other_revisions_are_found(fake, connect, name):
    plant(fake, NODE, lastStatus="STOPPING", **STOPPING)
    assert connect({"task_definition": name}).stages() == {NODE: Stage.LEAVING}


def test_a_new_cluster_does_not_search_for_stopping_tasks(fake, connect):
    assert connect(fresh=True).list() == {}
    assert [call.request.get("startedBy") for call in fake.calls] == [OWNER]


def test_ended_tasks_are_forgotten_in_time(fake, connect, monkeypatch):
    ecs = connect()
    ecs.launch()
    ecs.stop()
    assert ecs.stages() == {NODE: Stage.ENDED}
    monkeypatch.setattr(roster, "KEEP_ENDED_S", 0)
    assert ecs.list() == {}


# Stopping


def test_a_new_provider_stops_exactly_the_named_node(fake, connect):
    plant(fake, NODE)
    other = plant(fake, f"{OWNER}-11")
    connect().stop()
    assert fake.live() == [other]


def test_a_node_with_two_tasks_lasts_until_both_end(fake, connect):
    plant(fake, NODE, lastStatus="RUNNING")
    plant(fake, NODE, lastStatus="RUNNING")
    plant(fake, NODE, lastStatus="STOPPED", **STOPPING)
    ecs = connect()
    assert ecs.stages() == {NODE: Stage.RUNNING}
    ecs.stop()
    assert ecs.stages() == {NODE: Stage.ENDED} and not fake.live()


def test_an_unknown_task_is_an_error_only_while_it_may_yet_appear(fake, connect):
    patient, hasty = connect(), connect(NO_LAG)
    fake.lagging = True
    patient.launch()
    hasty.launch(again=True)
    hasty.stop()
    with pytest.raises(ClientError, match="not found"):
        patient.stop()
    fake.before = {"StopTask": [DENIED]}
    with pytest.raises(ClientError, match="not authorized"):
        hasty.stop()


# Checking


@pytest.mark.parametrize(
    ("definition", "settings", "complaint"),
    [
        (node_definition(secrets=[]), {}, "secrets must supply EBBTIDE_TOKEN"),
        (node_definition(name="app"), {}, "no container 'node', so set container to one of: app"),
        (node_definition(essential=False), {}, "must be essential"),
        (node_definition(restartPolicy={"enabled": True}), {}, "no restartPolicy"),
        (node_definition(memory=512), {}, "512 MiB is under the node's 2048"),
        (node_definition(stopTimeout=30), {"capacity": "fargate-spot"}, "stopTimeout must be 120"),
        (node_definition() | {"networkMode": "host"}, {}, "must be awsvpc"),
        (node_definition(), EC2 | {"subnets": []}, "set subnets"),
    ],
)
def test_check_names_what_is_wrong_with_the_definition(
    fake, connect, definition, settings, complaint
):
    fake.definition = definition
    with pytest.raises(ValueError, match=complaint):
        connect(settings).check()


def test_the_documented_definition_and_policy_are_enough(fake, connect):
    page = (Path(__file__).parents[2] / "docs/ecs.md").read_text()
    fake.definition, policy = map(json.loads, re.findall("```json\n(.*?)```", page, re.S))
    ecs = connect({"capacity": "fargate-spot"})
    ecs.check()
    ecs.launch()
    ecs.list()
    ecs.stop()
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    used = {f"ecs:{call.operation}" for call in fake.calls}
    assert allowed == used | {"ecs:TagResource", "iam:PassRole"}


# moto, as a second opinion on the shapes of requests and replies


@pytest.fixture
def moto_table():
    moto = pytest.importorskip("moto")
    from moto.moto_api import state_manager

    # Otherwise each DescribeTasks moves a task one step nearer to STOPPED.
    state_manager.set_transition("ecs::task", {"progression": "manual", "times": 10**6})
    with moto.mock_aws():
        ecs, ec2 = (boto3.client(name, ecs_fake.REGION) for name in ("ecs", "ec2"))
        ecs.create_cluster(clusterName="tide")
        ecs.register_task_definition(**node_definition(memory=2048))
        (image, *_) = ec2.describe_images()["Images"]
        (machine,) = ec2.run_instances(ImageId=image["ImageId"], MinCount=1, MaxCount=1)[
            "Instances"
        ]
        identity = json.dumps({"instanceId": machine["InstanceId"]})
        ecs.register_container_instance(cluster="tide", instanceIdentityDocument=identity)
        yield TABLE | {
            "task_definition": ecs_fake.FAMILY,
            "region": ecs_fake.REGION,
            "subnets": [machine["SubnetId"]],
            "security_groups": [ec2.describe_security_groups()["SecurityGroups"][0]["GroupId"]],
        }
    state_manager.unset_transition("ecs::task")


@pytest.mark.parametrize("capacity", ["fargate", "fargate-spot", "ec2"])
def test_a_life_on_moto(moto_table, drive, capacity):
    table, other = moto_table | {"capacity": capacity}, f"{OWNER}-2"
    first, second = drive(build(table)), drive(build(table))
    first.check()
    first.launch()
    first.launch(other)
    drive(build(table, owner="stranger")).launch("stranger-1")
    assert second.stages() == {NODE: Stage.RUNNING, other: Stage.RUNNING}
    second.stop()
    assert first.stages() == {NODE: Stage.ENDED, other: Stage.RUNNING}
    with pytest.raises(LaunchRefused, match="Cluster not found"):
        drive(build(table | {"cluster": "typo"})).launch()
