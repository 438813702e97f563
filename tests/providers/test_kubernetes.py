"""The Kubernetes provider with no cluster: its pods, its reading of statuses, and API faults."""

import asyncio
import codecs
import json
import socket

import httpx2
import pytest
import yaml
from lightkube import AsyncClient, ConfigError, KubeConfig
from lightkube.config.models import Cluster, User
from lightkube.resources.core_v1 import Pod

from ebbtide.model.provision import Sighting, Stage
from ebbtide.providers.base import Launch, LaunchRefused, Site, Throttled
from ebbtide.providers.kubernetes import KubernetesProvider
from ebbtide.providers.kubernetes.manifests import Blueprint
from ebbtide.providers.kubernetes.provider import PERMISSIONS
from ebbtide.providers.kubernetes.settings import KubernetesSettings
from ebbtide.providers.kubernetes.status import sighting
from providers.kubernetes_bed import MANIFESTS

SITE = Site("pods-abc", cpu=1.5, gpu=0.5, memory=2**30)
LAUNCH = Launch("pods-abc-1", ["python3", "$(HOME) $$"], {"EBBTIDE_TOKEN": "hush"})
PLAIN = "spec: {containers: [{name: a, image: b}]}"


@pytest.fixture
def build(tmp_path):
    def build(template, **settings):
        path = tmp_path / "pod.yaml"
        path.write_bytes(template if isinstance(template, bytes) else template.encode())
        return Blueprint(KubernetesSettings(pod_template=path, **settings), SITE).pod(LAUNCH)

    return build


def test_an_image_is_enough():
    pod = Blueprint(KubernetesSettings(image="mine"), SITE).pod(LAUNCH)
    [node] = pod.spec.containers
    assert (pod.metadata.name, pod.metadata.labels) == (LAUNCH.node, {"ebbtide/owner": SITE.owner})
    assert pod.metadata.annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert pod.metadata.annotations["karpenter.sh/do-not-disrupt"] == "true"
    assert pod.metadata.ownerReferences is None
    assert (pod.spec.restartPolicy, pod.spec.terminationGracePeriodSeconds) == ("Never", 3600)
    assert pod.spec.automountServiceAccountToken is False
    size = {"cpu": "1500m", "memory": str(2**30), "nvidia.com/gpu": "1"}
    assert (node.image, node.resources.requests, node.resources.limits) == ("mine", size, size)
    assert "hush" not in str(pod)


def test_the_template_wins_except_where_a_node_would_break(build):
    pod = build(
        """
        kind: Pod
        metadata:
          generateName: x-
          creationTimestamp: null
          labels: {team: a, ebbtide/owner: other}
          annotations: {karpenter.sh/do-not-disrupt: "false"}
        spec:
          restartPolicy: Always
          terminationGracePeriodSeconds: 0
          activeDeadlineSeconds: 900
          serviceAccountName: tasks
          containers:
            - {name: proxy, image: proxy}
            - name: main
              image: old
              command: [tini, --]
              env: [{name: A, value: $(B)}, {name: EBBTIDE_TOKEN, value: stale}]
              resources: {requests: {cpu: 0.5}, limits: {amd.com/gpu: 1}}
        """,
        container="main",
        image="new",
    )
    proxy, node = pod.spec.containers
    assert proxy.to_dict() == {"name": "proxy", "image": "proxy"}
    assert pod.metadata.generateName is None
    assert pod.metadata.labels == {"team": "a", "ebbtide/owner": SITE.owner}
    assert pod.metadata.annotations["karpenter.sh/do-not-disrupt"] == "false"
    assert (pod.spec.restartPolicy, pod.spec.terminationGracePeriodSeconds) == ("Never", 0)
    assert pod.spec.automountServiceAccountToken is None
    assert (node.image, node.command) == ("new", ["tini", "--", "python3", "$$(HOME) $$$$"])
    variables = [(variable.name, variable.value) for variable in node.env]
    assert variables == [("A", "$(B)"), ("EBBTIDE_TOKEN", None), ("EBBTIDE_TIME_LEFT", "900")]
    assert node.resources.requests == {"cpu": "0.5", "memory": str(2**30)}
    assert node.resources.limits == {"amd.com/gpu": "1", "memory": str(2**30)}


def test_resources_of_the_whole_pod_win_too(build):
    pod = build("spec: {resources: {limits: {cpu: 1}}, containers: [{name: a, image: b}]}")
    assert "cpu" not in pod.spec.containers[0].resources.requests


def test_a_template_from_windows(build):
    pod = build(codecs.BOM_UTF8 + b"---\r\nspec:\r\n  containers:\r\n  - {name: a, image: b}\r\n")
    assert pod.spec.containers[0].image == "b"


@pytest.mark.parametrize(
    ("template", "settings", "complaint"),
    [
        ("", {}, "pod.yaml: it must hold one Pod"),
        (f"{PLAIN}\n---\n{PLAIN}", {}, "one Pod"),
        ("spec: [", {}, "pod.yaml: while parsing"),
        (b"\xff\x00\x80", {}, "pod.yaml: unacceptable character"),
        ("kind: Deployment", {}, "a Pod, not a Deployment"),
        ("metadata: {}", {}, "no spec.containers"),
        ("spec: {containers: a}", {}, r"Expected `array`.*\$.spec.containers"),
        (PLAIN.replace("image", "imgae"), {}, r"`imgae` at .*containers\[0\].*mean `image`"),
        ("spec: {containers: [{name: a}]}", {}, "'a' has no image"),
        ("spec: {containers: [{name: a, image: b, args: [c]}]}", {}, "must have no args"),
        ("spec: {containers: [{name: a}, {name: b}]}", {}, "`container` must name .* a, b"),
        (PLAIN, {"container": "z"}, "`container` must name .* a"),
        (PLAIN, {"namespace": "*"}, r"the namespace '\*' must be"),
    ],
)
def test_a_bad_template_is_explained(build, template, settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        build(template, **settings)


def test_bad_settings_are_explained(tmp_path):
    with pytest.raises(ValueError, match="give an image, a pod_template"):
        KubernetesSettings()
    with pytest.raises(ValueError, match="there is no template"):
        KubernetesSettings(image="a", container="b")
    with pytest.raises(ValueError, match=r"none\.yaml: No such file"):
        KubernetesProvider(KubernetesSettings(pod_template=tmp_path / "none.yaml"), SITE)


def write_kubeconfig(path, server):
    contexts = [{"name": n, "context": {"cluster": "c", "user": "u", "namespace": n}} for n in "ab"]
    config = {
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
        "contexts": contexts,
        "current-context": "a",
    }
    path.write_text(yaml.safe_dump(config))
    return path


def test_the_context_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "k", "http://127.0.0.1")))
    assert KubernetesSettings(image="i").login().namespace == "a"
    assert KubernetesSettings(image="i", context="b").login().namespace == "b"
    with pytest.raises(ConfigError, match="'c' not found"):
        KubernetesSettings(image="i", context="c").login()
    monkeypatch.setenv("KUBECONFIG", "one:two")
    with pytest.raises(ConfigError, match="several files"):
        KubernetesSettings(image="i").login()


def test_a_server_that_is_down_is_named(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        path = write_kubeconfig(tmp_path / "k", server)
        provider = KubernetesProvider(KubernetesSettings(image="i", kubeconfig=path), SITE)
        with pytest.raises(ConnectionError, match=f"no answer from Kubernetes at {server}"):
            asyncio.run(provider.list())


def test_the_shipped_role_grants_what_is_needed_and_no_more():
    manifests = yaml.safe_load_all((MANIFESTS / "rbac.yaml").read_text())
    [role] = [manifest for manifest in manifests if manifest["kind"] == "Role"]
    assert {r: tuple(x["verbs"]) for x in role["rules"] for r in x["resources"]} == PERMISSIONS


def pod_of(phase="Pending", number=1, **status):
    metadata = {
        "name": f"{SITE.owner}-{number}",
        "uid": "u",
        "labels": {"ebbtide/owner": SITE.owner},
        "annotations": {"ebbtide/container": "node", "ebbtide/secret": "ours"},
    }
    return {"metadata": metadata, "status": {"phase": phase, **status}}


def states(name="node", **state):
    return [
        {
            "name": name,
            "image": "",
            "imageID": "",
            "ready": False,
            "restartCount": 0,
            "state": state,
        }
    ]


def waiting(reason, message):
    return pod_of(containerStatuses=states(waiting={"reason": reason, "message": message}))


FAILURE = {"exitCode": 1, "reason": "Error", "message": "noise\nthe cause\n"}
SURVIVOR = {"exitCode": 0, "reason": "OOMKilled"}
PREEMPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}


@pytest.mark.parametrize(
    ("pod", "stage", "reason"),
    [
        (pod_of("Unknown"), Stage.RUNNING, ""),
        (pod_of("Running", conditions=[PREEMPTED]), Stage.LEAVING, "PreemptionByScheduler"),
        (pod_of("Running", conditions=[PREEMPTED | {"status": "False"}]), Stage.RUNNING, ""),
        (pod_of("Failed", reason="Evicted", message="low disk"), Stage.ENDED, "Evicted: low disk"),
        (
            pod_of("Running", containerStatuses=states(terminated=FAILURE)),
            Stage.LEAVING,
            "Error (exit code 1): the cause",
        ),
        (
            pod_of("Running", containerStatuses=states("side", terminated=FAILURE)),
            Stage.RUNNING,
            "",
        ),
        (
            pod_of("Failed", initContainerStatuses=states("setup", terminated=FAILURE)),
            Stage.ENDED,
            "container setup: Error (exit code 1): the cause",
        ),
        (
            pod_of("Succeeded", containerStatuses=states(terminated=SURVIVOR)),
            Stage.ENDED,
            "exit code 0, some time after a process in it was OOMKilled",
        ),
        (waiting("InvalidImageName", "no"), Stage.BLOCKED, "InvalidImageName: no"),
        (waiting("ErrImagePull", "QPS exceeded"), Stage.QUEUED, "ErrImagePull: QPS exceeded"),
    ],
)
def test_statuses(pod, stage, reason):
    assert sighting(Pod.from_dict(pod), secret_sent=True) == Sighting(stage, reason)


@pytest.mark.parametrize(
    ("secret", "sent", "stage"),
    [("ours", True, Stage.QUEUED), ("ours", False, Stage.BLOCKED), ("theirs", True, Stage.BLOCKED)],
)
def test_only_a_secret_that_is_on_its_way_is_waited_for(secret, sent, stage):
    pod = waiting("CreateContainerConfigError", f'secret "{secret}" not found')
    assert sighting(Pod.from_dict(pod), sent).stage is stage


def scripted(*replies):
    """A provider whose requests get these replies, for faults that a real server rarely shows."""
    script = list(replies)
    provider = KubernetesProvider(KubernetesSettings(image="i"), SITE)
    login = KubeConfig.from_one(cluster=Cluster(server="http://127.0.0.1"), user=User(token="t"))
    provider._client = AsyncClient(login, transport=httpx2.MockTransport(lambda _: script.pop(0)))
    return provider


def failure(code, reason=""):
    return httpx2.Response(code, json={"code": code, "reason": reason, "message": f"got {code}"})


def page(token, *pods):
    return httpx2.Response(200, json={"metadata": {"continue": token}, "items": pods})


def test_an_empty_page_does_not_end_a_listing():
    provider = scripted(page("a", pod_of()), page("b"), page("", pod_of(number=2)))
    assert list(asyncio.run(provider.list())) == ["pods-abc-1", "pods-abc-2"]


def test_a_listing_that_expires_gives_no_part():
    with pytest.raises(httpx2.HTTPStatusError, match="got 410"):
        asyncio.run(scripted(page("a", pod_of()), failure(410)).list())


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        ([failure(429)], Throttled),
        ([httpx2.Response(429, text="Too many requests")], Throttled),
        ([failure(409, "Conflict"), failure(404)], Throttled),
        ([failure(422), failure(404)], LaunchRefused),
        ([failure(500)], httpx2.HTTPStatusError),
        ([failure(403), failure(503)], httpx2.HTTPStatusError),
        ([httpx2.Response(201, json=pod_of()), failure(409, "Conflict")], Throttled),
        ([httpx2.Response(201, json=pod_of()), failure(500)], httpx2.HTTPStatusError),
    ],
)
def test_a_launch_is_called_refused_only_when_that_is_certain(replies, outcome):
    with pytest.raises(outcome):
        asyncio.run(scripted(*replies).launch(LAUNCH))


def test_a_watch_hints_at_news_and_keeps_an_ending_for_one_listing():
    ended = pod_of("Failed", reason="Evicted")
    events = [("ADDED", pod_of()), ("MODIFIED", pod_of()), ("DELETED", ended)]
    events.append(("ERROR", {"code": 410, "message": "too old"}))
    stream = "\n".join(json.dumps({"type": kind, "object": body}) for kind, body in events)
    provider, hints = scripted(httpx2.Response(200, text=stream), page(""), page("")), []
    with pytest.raises(httpx2.HTTPStatusError, match="too old"):
        asyncio.run(provider.watch(lambda: hints.append(1)))
    assert len(hints) == 2
    assert asyncio.run(provider.list()) == {"pods-abc-1": Sighting(Stage.ENDED, "Evicted")}
    assert asyncio.run(provider.list()) == {}
