"""ECS on 127.0.0.1, with what moto lacks: client tokens, `failures`, paging, throttling and lag.

Every request and reply is checked against botocore's model of the service. It imports nothing of
ebbtide, and runs a task's command as a real process if told to.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
import uuid
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
import psutil
from botocore.validate import ParamValidator

CLUSTER, FAMILY, REGION = "tide", "ebbtide-node", "us-east-1"
ARN = f"arn:aws:ecs:{REGION}:123456789012"
SECRET = f"arn:aws:ssm:{REGION}:123456789012:parameter/ebbtide/node-token"

# With these, boto3 reads none of the user's files and asks no metadata service.
ENV = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}

# The published limits of an account in a region, as (burst, refill a second).
LIMITS = {
    "modify": (100, 40),
    "read": (100, 20),
    "definitions": (50, 20),
    "fargate calls": (20, 20),
    "fargate launches": (100, 20),
}
BUCKETS = {
    "RunTask": ["modify"],
    "StopTask": ["modify"],
    "ListTasks": ["read"],
    "DescribeTasks": ["read"],
    "DescribeTaskDefinition": ["definitions"],
}

Call = namedtuple("Call", "at operation request error")


def node_definition(**container):
    secrets = [{"name": "EBBTIDE_TOKEN", "valueFrom": SECRET}]
    node = {"name": "node", "image": "ebbtide", "stopTimeout": 120, "secrets": secrets}
    return {"family": FAMILY, "networkMode": "awsvpc", "containerDefinitions": [node | container]}


class Fault(Exception):
    def __init__(self, code, message, status=400, **fields):
        self.code, self.status = code, status
        self.body = {"__type": code, "message": message, **fields}


def require(condition, message):
    if not condition:
        raise Fault("InvalidParameterException", message)


class Bucket:
    def __init__(self, burst, rate):
        self.burst, self.rate = burst, rate
        self.tokens, self.at = burst, time.monotonic()

    def has_token(self, now):
        self.tokens = min(self.burst, self.tokens + (now - self.at) * self.rate)
        self.at = now
        return self.tokens >= 1


class Task:
    def __init__(self, request):
        self.request = request
        self.node = request.get("clientToken")
        self.arn = f"{ARN}:task/{CLUSTER}/{uuid.uuid4().hex}"
        self.hidden = False  # As a new task may be, since the API is eventually consistent.
        self.process = None
        self.fields = {"lastStatus": "PROVISIONING", "desiredStatus": "RUNNING"}

    @property
    def ended(self):
        return self.fields["lastStatus"] == "STOPPED"

    def begin_to_stop(self, code, reason):
        if self.fields["desiredStatus"] != "STOPPED":
            self.fields |= {"desiredStatus": "STOPPED", "stopCode": code, "stoppedReason": reason}

    def describe(self):
        echoed = {
            key: self.request[key] for key in ("overrides", "startedBy") if key in self.request
        }
        return {"taskArn": self.arn, **echoed, **self.fields}


class FakeEcs:
    def __init__(self, folder=None, limits=LIMITS):
        """With a folder, tasks run as processes and log there. Else they stay PROVISIONING."""
        self.folder = folder
        self.definition = node_definition()
        self.secrets = {}  # Values, by ARN.
        self.tasks = {}  # By ARN.
        self.calls = []
        self.violations = []  # Requests that the model does not allow.
        self.page_sizes = [100]  # The last one repeats.
        self.stalled = False
        self.lagging = False
        self.run_task_s = 0.0  # How long a reply to RunTask takes.
        self.failures = []  # What RunTask reports instead of placing a task.
        self.before = {}  # By operation, a Fault or None for each of its next calls.
        self.after = {}  # The same, but the call takes effect first.
        self.lock = threading.RLock()
        self._by_token = {}
        self._reapers = []
        self._buckets = {name: Bucket(*limit) for name, limit in limits.items()}
        self._model = botocore.session.get_session().get_service_model("ecs")
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def settings(self, **more):
        """A `[manager.ecs]` table that leads here."""
        place = {"cluster": CLUSTER, "region": REGION, "endpoint_url": self.url}
        return place | {"task_definition": FAMILY, "subnets": ["subnet-0a1b2c3d"]} | more

    def toml(self, **more):
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in self.settings(**more).items()]
        return "[manager.ecs]\n" + "".join(lines)

    def accepted(self, operation):
        return [c for c in self.calls.copy() if c.operation == operation and not c.error]

    def live(self):
        with self.lock:
            return [task for task in self.tasks.values() if not task.ended]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        with self.lock:
            self.stalled = True
            for task in self.live():
                self.kill(task)
        for reaper in self._reapers:
            reaper.join()
        assert not self.violations, self.violations

    # What happens to tasks

    def interrupt(self, task, code, reason):
        with self.lock:
            task.begin_to_stop(code, reason)
            if task.process is None:
                task.fields["lastStatus"] = "STOPPED"
            elif not task.ended:
                task.process.terminate()

    def kill(self, task):
        with self.lock:
            task.begin_to_stop("TerminationNotice", "Host EC2 instance was terminated.")
            if task.process is not None and not task.ended:
                _kill_container(task.process)
            task.fields["lastStatus"] = "STOPPED"

    def _start(self, task):
        (container,) = self.definition["containerDefinitions"]
        (override,) = task.request["overrides"]["containerOverrides"]
        env = {"PATH": os.environ["PATH"], "TMPDIR": str(self.folder)}
        env |= {name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}
        env |= {variable["name"]: variable["value"] for variable in override["environment"]}
        try:
            env |= {s["name"]: self.secrets[s["valueFrom"]] for s in container["secrets"]}
            with (self.folder / f"{task.node}.log").open("a") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                task.process = subprocess.Popen(
                    override["command"], env=env, start_new_session=True, **streams
                )
        except KeyError:
            self.interrupt(task, "TaskFailedToStart", "ResourceInitializationError: no such secret")
        except OSError as error:
            self.interrupt(task, "TaskFailedToStart", f"CannotStartContainerError: {error}")
        else:
            task.fields["lastStatus"] = "RUNNING"
            self._reapers.append(threading.Thread(target=self._reap, args=(task,), daemon=True))
            self._reapers[-1].start()

    def _reap(self, task):
        code = task.process.wait()
        with self.lock:
            task.begin_to_stop("EssentialContainerExited", "Essential container in task exited")
            container = {"name": "node", "exitCode": code if code >= 0 else 128 - code}
            task.fields |= {"lastStatus": "STOPPED", "containers": [container]}

    # The API

    def handle(self, operation, request):
        """The HTTP status and the body."""
        with self.lock:
            now = time.monotonic()
            try:
                reply = self._answer(operation, request, now)
            except Fault as fault:
                self.calls.append(Call(now, operation, request, fault.code))
                return fault.status, fault.body
            self.calls.append(Call(now, operation, request, None))
        if operation == "RunTask":
            time.sleep(self.run_task_s)
        return 200, reply

    def _answer(self, operation, request, now):
        model = self._model.operation_model(operation)
        self._validate(request, model.input_shape)
        self._throttle(operation, request, now)
        self._inject(self.before, operation)
        if request.get("cluster", CLUSTER) != CLUSTER:
            raise Fault("ClusterNotFoundException", "Cluster not found.")
        reply = getattr(self, botocore.xform_name(operation))(request)
        self._validate(reply, model.output_shape)
        self._inject(self.after, operation)
        return reply

    def _validate(self, value, shape):
        report = ParamValidator().validate(value, shape)
        problems = (
            [report.generate_report()] if report.has_errors() else [*_bad_enums(value, shape)]
        )
        self.violations += problems
        require(not problems, "; ".join(problems))

    def _throttle(self, operation, request, now):
        names = BUCKETS[operation]
        if operation == "RunTask" and _on_fargate(request):
            names = [*names, "fargate calls", "fargate launches"]
        buckets = [self._buckets[name] for name in names if name in self._buckets]
        if not all(bucket.has_token(now) for bucket in buckets):
            raise Fault("ThrottlingException", "Rate exceeded")
        for bucket in buckets:
            bucket.tokens -= 1

    @staticmethod
    def _inject(faults, operation):
        if faults.get(operation) and (fault := faults[operation].pop(0)):
            raise fault

    def run_task(self, request):
        require(re.fullmatch(r"[!-~]{1,64}", request["clientToken"]), "Invalid clientToken.")
        require(re.fullmatch(r"[\w/-]{0,128}", request.get("startedBy", "")), "Invalid startedBy.")
        require(request.get("count", 1) == 1, "This fake starts one task a call.")
        require(
            not {"launchType", "capacityProviderStrategy"} <= request.keys(),
            "Specifying both a launch type and capacity provider strategy is not supported.",
        )
        overrides = request.get("overrides", {})
        length = len(json.dumps(overrides, separators=(",", ":"), ensure_ascii=False))
        require(length <= 8192, "Container Overrides length must be at most 8192")
        definition = self.describe_task_definition(request)["taskDefinition"]
        require(
            (definition["networkMode"] == "awsvpc") == ("networkConfiguration" in request),
            "Network Configuration must be provided when networkMode 'awsvpc' is specified.",
        )
        names = [container["name"] for container in definition["containerDefinitions"]]
        for container in overrides.get("containerOverrides", ()):
            require(
                container["name"] in names, "Override is not for a container in the definition."
            )
        task = self._by_token.get(request["clientToken"])
        if task is not None and task.request != request:
            raise Fault("ConflictException", "The token is in use.", resourceIds=[task.arn])
        if task is None:
            if self.failures:
                return {"tasks": [], "failures": self.failures}
            task = Task(request)
            task.hidden = self.lagging
            self.tasks[task.arn] = self._by_token[task.node] = task
            if self.folder and not self.stalled:
                self._start(task)
        return {"tasks": [task.describe()], "failures": []}

    def list_tasks(self, request):
        filters = request.keys() - {"cluster", "nextToken", "maxResults"}
        require(
            "startedBy" not in filters or len(filters) == 1,
            "cannot specify startedBy with other arguments",
        )

        def matches(task):
            family = _family(task.request["taskDefinition"])
            return (
                not task.hidden
                and task.fields["desiredStatus"] == request.get("desiredStatus", "RUNNING")
                and request.get("startedBy") in (None, task.request.get("startedBy"))
                and request.get("family") in (None, family)
            )

        page, _, last = request.get("nextToken", "0 ").partition(" ")
        size = self.page_sizes[min(int(page), len(self.page_sizes) - 1)]
        rest = sorted(arn for arn, task in self.tasks.items() if arn > last and matches(task))
        reply = {"taskArns": rest[:size]}
        if rest[size:]:
            reply["nextToken"] = f"{int(page) + 1} {max(rest[:size], default=last)}"
        return reply

    def describe_tasks(self, request):
        arns = request["tasks"]
        require(1 <= len(arns) <= 100, "Tasks must have between 1 and 100 items.")
        return {
            "tasks": [self.tasks[arn].describe() for arn in arns if self._shows(arn)],
            "failures": [{"arn": a, "reason": "MISSING"} for a in arns if not self._shows(a)],
        }

    def stop_task(self, request):
        require(self._shows(request["task"]), "The referenced task was not found.")
        task = self.tasks[request["task"]]
        self.interrupt(task, "UserInitiated", request.get("reason", "Task stopped by user"))
        return {"task": task.describe()}

    def describe_task_definition(self, request):
        if _family(request["taskDefinition"]) != FAMILY:
            raise Fault("ClientException", "Unable to describe task definition.")
        return {"taskDefinition": self.definition}

    def _shows(self, arn):
        return arn in self.tasks and not self.tasks[arn].hidden


def _family(definition):
    return re.fullmatch(r"(?:arn:.*/)?([\w-]+)(?::\d+)?", definition)[1]


def _on_fargate(request):
    providers = [item["capacityProvider"] for item in request.get("capacityProviderStrategy", ())]
    return bool({request.get("launchType"), *providers} & {"FARGATE", "FARGATE_SPOT"})


def _bad_enums(value, shape):
    """botocore's own validator lets these through."""
    if shape.type_name == "structure":
        for name, member in value.items():
            yield from _bad_enums(member, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            yield from _bad_enums(item, shape.member)
    elif shape.type_name == "string" and shape.enum and value not in shape.enum:
        yield f"{value!r} is no {shape.name}"


def _kill_container(process):
    inside = []
    with contextlib.suppress(psutil.NoSuchProcess):
        inside = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in inside:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.send_signal(signal.SIGKILL)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill managers in mid-call.
            super().handle()

    def do_POST(self):
        length = int(self.headers.get("Content-Length", -1))
        sent = self.rfile.read(max(length, 0))
        if len(sent) != length:
            raise ConnectionError
        operation = self.headers["X-Amz-Target"].rpartition(".")[2]
        status, reply = self.server.fake.handle(operation, json.loads(sent))
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/x-amz-json-1.1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
