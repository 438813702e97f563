"""What users of ECS see, through a real head and manager, with real nodes on the fake."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from support import wait_for, where

from providers import require
from providers.conftest import Deployment
from providers.ecs_bed import EcsBed

pytestmark = pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")


@pytest.fixture
def ecs(tmp_path, standing):
    require(EcsBed)
    with contextlib.closing(EcsBed(tmp_path)) as bed:
        deployment = Deployment(bed, standing)
        yield deployment
        if client := getattr(deployment, "client", None):
            client._session.shutdown(wait=True, abort=True)
        standing.kill()


def check(ecs, config):
    path = ecs.folder / "head.toml"
    path.write_text(config)
    options = "--config", path, "--listen", "127.0.0.1:0"
    command = ecs.standing.command("manager", "check", *options, state=None)
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | ecs.bed.env)


def test_a_node_joins_with_the_definitions_token_and_no_request_holds_one(ecs):
    client, fake = ecs.start(ecs.table(plain=True, idle_timeout=60)), ecs.bed.fake
    assert [client.submit(where).result()] == ecs.bed.held()
    sent = json.dumps([call.request for call in fake.calls])
    assert "EBBTIDE_NODE_ID" in sent and "TOKEN" not in sent
    assert not any(token in sent for token in fake.secrets.values())


def test_a_task_that_cannot_start_says_why(ecs):
    client = ecs.start(ecs.table(plain=True).replace(sys.executable, "/no/such/python"))
    future = client.submit(where)
    why = wait_for(lambda: "failed" in (why := client.why(future)) and why, "a reason")
    assert "TaskFailedToStart" in why and "/no/such/python" in why


def test_a_node_with_a_revoked_token_fails_its_launch(ecs):
    client = ecs.start(ecs.table(plain=True))
    assert ecs.standing.run("token", "revoke", "ecs-nodes").returncode == 0
    client.submit(where)
    assert "node exited with 1" in wait_for(lambda: client.status().managers[0].error, "a reason")


def test_check_reports_a_missing_permission_without_waiting_out_the_lag(ecs):
    from providers.ecs_fake import Fault

    denied = Fault("AccessDeniedException", "not authorized to perform: iam:PassRole")
    ecs.bed.fake.before = {"RunTask": [denied] * 9}
    result = check(ecs, ecs.table(plain=True).replace("listing_lag = 0.5", "listing_lag = 300"))
    assert result.returncode == 1 and "iam:PassRole" in result.stderr


def test_check_launches_nothing_from_a_definition_without_the_token(ecs):
    ecs.bed.fake.definition["containerDefinitions"][0]["secrets"] = []
    result = check(ecs, ecs.table(plain=True))
    assert result.returncode == 1 and "secrets must supply EBBTIDE_TOKEN" in result.stderr
    assert not ecs.bed.fake.tasks


def test_a_size_that_fargate_lacks_is_a_config_error(ecs):
    result = check(ecs, ecs.table(plain=True, cpu=3))
    assert result.returncode and not ecs.bed.fake.calls
    assert "head.toml" in result.stderr and 'cpu = 4, memory = "8GiB"' in result.stderr
