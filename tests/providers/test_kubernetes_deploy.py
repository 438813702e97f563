"""The head in a pod, from the manifests in deploy/. Run under tests/testbeds/kubernetes.sh."""

import contextlib
import os
import re
import shutil
import subprocess

import pytest
import yaml
from lightkube.resources.core_v1 import PersistentVolume
from support import PATIENCE_S, Counter, Gate, wait_for

import ebbtide
from providers import require
from providers.kubernetes_bed import MANIFESTS, KubernetesBed, host_python

HEAD = "ebbtide-0"


class Installation:
    """Changes only what the testbed lacks: the image, DNS, a storage class and spare CPUs."""

    def __init__(self, bed):
        self.bed, self.kubectl = bed, bed.kubectl
        self.shared, state = bed.folder / "shared", bed.folder / "state"
        for folder in (self.shared, state):
            folder.mkdir()
            folder.chmod(0o777)
        volume = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "hostPath": {"path": str(state)},
            "claimRef": {"namespace": bed.namespace, "name": f"state-{HEAD}"},
        }
        metadata = {"name": bed.namespace}
        bed.admin.create(PersistentVolume.from_dict({"metadata": metadata, "spec": volume}))

        self.copy = shutil.copytree(MANIFESTS, bed.folder / "manifests")
        service_ip = "10.96.0.77"
        with self.editing("head.yaml") as (service, head):
            service["spec"]["clusterIP"] = service_ip
            host_python(head["spec"]["template"]["spec"])
        with self.editing("pod.yaml") as [pod]:
            host_python(pod["spec"], self.shared)
            pod["spec"]["hostAliases"] = [{"ip": service_ip, "hostnames": ["ebbtide"]}]
            size = {"requests": {"cpu": "20m"}, "limits": {"memory": "256Mi"}}
            pod["spec"]["containers"][0]["resources"] = size
        self.kubectl("apply", "--kustomize", self.copy)
        self.kubectl("rollout", "status", "statefulset/ebbtide", f"--timeout={PATIENCE_S}s")
        self.address = f"{service_ip}:7711"

    @contextlib.contextmanager
    def editing(self, name):
        documents = list(yaml.safe_load_all((self.copy / name).read_text()))
        yield documents
        (self.copy / name).write_text(yaml.safe_dump_all(documents))

    def ebbtide(self, *args):
        return self.kubectl("exec", HEAD, "--", "ebbtide", *args).stdout

    def nodes(self):
        return set(self.bed.pods()) - {HEAD}


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    require(KubernetesBed)
    bed = KubernetesBed(tmp_path_factory.mktemp("installation"))
    with contextlib.closing(bed):
        installation = Installation(bed)
        installation.token = installation.ebbtide("token", "create", "alice").strip()
        yield installation
        log = installation.kubectl("logs", HEAD).stdout
        installation.kubectl("delete", "--wait=false", "--kustomize", installation.copy)
    assert "Traceback" not in log


@pytest.fixture
def client(installation):
    def connect():
        with contextlib.suppress(ConnectionError):  # The Service lags behind the pod.
            return ebbtide.Client(installation.address, token=installation.token)

    with wait_for(connect, "the Service to answer") as client:
        yield client


@pytest.fixture
def gate(installation, client, request):
    folder = installation.shared / request.node.name
    folder.mkdir()
    folder.chmod(0o755)
    gate = Gate(folder)
    gate.log.chmod(0o666)
    yield gate
    gate.open()


def test_the_manifests_meet_the_restricted_standard(tmp_path):
    require(KubernetesBed)
    with contextlib.closing(KubernetesBed(tmp_path)) as bed:
        bed.kubectl("label", "ns", bed.namespace, "pod-security.kubernetes.io/warn=restricted")

        def warns(*source):
            return "PodSecurity" in bed.kubectl("apply", "--dry-run=server", *source).stderr

        def node_warns(**changes):
            pod = yaml.safe_load((MANIFESTS / "pod.yaml").read_text())
            pod["metadata"]["name"], pod["spec"] = "node", pod["spec"] | changes
            bed.template.write_text(yaml.safe_dump(pod))
            return warns("--filename", bed.template)

        wait_for(lambda: node_warns(hostNetwork=True), "the standard to apply")
        assert not node_warns() and not warns("--kustomize", MANIFESTS)


def test_tasks_get_neither_root_nor_a_login(client):
    assert client.submit(os.getuid).result(PATIENCE_S) == 10001
    assert not client.submit(os.path.exists, "/var/run/secrets/kubernetes.io").result(PATIENCE_S)


def test_one_forwarded_port_is_enough(installation, monkeypatch):
    monkeypatch.setenv("EBBTIDE_RELAY", "1")
    command = ["kubectl", "-n", installation.bed.namespace, "port-forward", "service/ebbtide"]
    command += ["--address", "127.0.0.1", ":7711"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
            with ebbtide.Client(address, token=installation.token) as client:
                assert client.submit(abs, -1).result(PATIENCE_S) == 1
        finally:
            forward.kill()


def test_an_eviction_reruns_nothing(installation, client, gate):
    held = client.submit(gate.hold, "once")
    [(_, node, _)] = gate.wait_for(1)
    installation.bed.evict(node)
    wait_for(lambda: {n.id: n.state for n in client.nodes()}[node] == "draining", "a drain")
    gate.open()
    assert held.result(PATIENCE_S) == "once" and gate.names == ["once"]
    wait_for(lambda: node not in installation.nodes(), "the evicted pod to go")


def test_a_task_that_outgrows_its_pod_fails_alone(client):
    with pytest.raises(ebbtide.WorkerLost, match=r"its worker .*killed"):
        client.options(retries=0).submit(eval, "len(b'x' * 2**30)").result(PATIENCE_S)
    assert client.submit(abs, -1).result(PATIENCE_S) == 1


def test_work_outlives_the_heads_pod_and_then_no_pod_is_left(installation, client, gate):
    counter = client.actor(Counter, 1)
    assert counter.add(1).result(PATIENCE_S) == 2
    held = client.submit(gate.hold, "once")
    gate.wait_for(1)
    installation.kubectl("delete", "pod", HEAD)
    installation.kubectl("wait", "--for=create", f"pod/{HEAD}")
    installation.kubectl("wait", "--for=condition=Ready", f"pod/{HEAD}")
    assert client.submit(abs, -1).result(PATIENCE_S) == 1  # Needs a new pod.
    gate.open()
    assert held.result(PATIENCE_S) == "once" and gate.names == ["once"]
    assert counter.add(1).result(PATIENCE_S) == 3
    client.kill(counter)
    wait_for(lambda: not installation.nodes() and not installation.bed.secrets(), "all nodes to go")
