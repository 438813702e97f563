"""The Kubernetes provider on a real cluster. Run under tests/testbeds/kubernetes.sh."""

import asyncio
import sys

import pytest
from lightkube.resources.core_v1 import Pod, ResourceQuota
from support import wait_for

from ebbtide.model.provision import Stage
from ebbtide.providers.base import Launch, LaunchRefused, Site
from ebbtide.providers.kubernetes import KubernetesProvider
from ebbtide.providers.kubernetes.settings import KubernetesSettings
from providers import require
from providers.kubernetes_bed import KubernetesBed

NODE = "pods-abc-1"
OBEY_SIGTERM = "import signal; signal.signal(signal.SIGTERM, lambda *_: exit()); signal.pause()"


@pytest.fixture
def bed(tmp_path):
    require(KubernetesBed)
    bed = KubernetesBed(tmp_path)
    yield bed
    bed.close()


class Driver:
    """Calls a provider as a manager that has just started would."""

    def __init__(self, bed, **settings):
        self.bed, self.settings = bed, settings

    def call(self, method, *args):
        files = {"pod_template": self.bed.template, "kubeconfig": self.bed.kubeconfig}
        provider = KubernetesProvider(
            KubernetesSettings(**files | self.settings), Site("pods-abc", 1)
        )

        async def call():
            try:
                return await getattr(provider, method)(*args)
            finally:
                await provider.close()

        return asyncio.run(call())

    def launch(self, code=OBEY_SIGTERM, *args, node=NODE):
        self.call("launch", Launch(node, [sys.executable, "-c", code, *args], {"TOKEN": "hush"}))

    def reason(self, stage, node=NODE):
        """The reason that is given once the node is at this stage."""

        def reached():
            seen = self.call("list")[node]
            return seen.stage is stage and seen.reason

        return wait_for(reached, stage)


@pytest.fixture
def driver(bed):
    return Driver(bed)


def limit(bed, name, count):
    quota = {"metadata": {"name": "few"}, "spec": {"hard": {name: str(count)}}}
    bed.admin.create(ResourceQuota.from_dict(quota))
    wait_for(lambda: bed.admin.get(ResourceQuota, "few").status.used, "the quota to be counted")


def test_text_stays_text_and_the_secret_goes_with_its_pod(bed, driver):
    text, out = "$(TOKEN) $$(PATH) $ é \"'\n", bed.folder / "out"
    driver.launch(
        "import os, sys; open(sys.argv[1], 'w').write(sys.argv[2] + os.getenv('TOKEN'))",
        str(out),
        text,
    )
    assert driver.reason(Stage.ENDED) == "Completed (exit code 0)"
    assert out.read_text() == text + "hush"
    assert "hush" not in str(bed.pods()) and len(bed.secrets()) == 1
    driver.call("stop", NODE)
    wait_for(lambda: not bed.pods() and not bed.secrets(), "the pod and its Secret to go")
    driver.call("stop", NODE)


def test_a_repeated_launch_makes_one_pod_even_over_quota(bed, driver):
    bed.stall(True)
    driver.launch()
    driver.launch()
    bed.refuse(True)
    driver.launch()
    with pytest.raises(LaunchRefused, match="exceeded quota"):
        driver.launch(node="pods-abc-2")
    assert list(bed.pods()) == [NODE] and len(bed.secrets()) == 1
    assert driver.reason(Stage.QUEUED).startswith("Unschedulable: 0/1 nodes are available")


def test_a_refused_secret_takes_its_pod_back(bed, driver):
    limit(bed, "secrets", 0)
    with pytest.raises(LaunchRefused, match=r"exceeded quota.*secrets"):
        driver.launch()
    wait_for(lambda: not bed.pods(), "the pod to go")


def test_a_pod_whose_manager_died_before_making_its_secret(bed, driver, monkeypatch):
    async def die(*_):
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(KubernetesProvider, "_create_secret", die)
        driver.launch()
    assert "not found" in driver.reason(Stage.BLOCKED)
    driver.launch()
    [secret] = bed.secrets()
    assert secret.metadata.ownerReferences[0].uid == bed.pods()[NODE].metadata.uid


def test_what_belongs_to_others_is_left_alone(bed, driver):
    bed.stall(True)
    spec = {"containers": [{"name": "a", "image": "b"}]}
    for name, owner in [(NODE, "pods-xyz"), (f"{NODE}-debug", "pods-abc")]:
        metadata = {"name": name, "labels": {"ebbtide/owner": owner}}
        bed.admin.create(Pod.from_dict({"metadata": metadata, "spec": spec}))
        driver.call("stop", name)
    with pytest.raises(LaunchRefused, match="someone else has a pod"):
        driver.launch()
    assert driver.call("list") == {} and len(bed.pods()) == 2 and not bed.secrets()


def test_a_bad_image_blocks(bed):
    driver = Driver(bed, image="localhost/absent:1")
    driver.launch()
    assert "localhost/absent:1" in driver.reason(Stage.BLOCKED)


def test_a_pod_that_the_server_rejects(bed, driver):
    bed.write_template(volumeMounts=[{"name": "absent", "mountPath": "/a"}])
    with pytest.raises(LaunchRefused, match='Not found: "absent"'):
        driver.launch()


def test_endings_are_explained(bed, driver):
    bed.write_template(resources={"requests": {"cpu": "20m"}, "limits": {"memory": "64Mi"}})
    driver.launch("b'x' * 2**28")
    driver.launch("import absent", node="pods-abc-2")
    assert driver.reason(Stage.ENDED) == "OOMKilled (exit code 137)"
    assert driver.reason(Stage.ENDED, "pods-abc-2").endswith("No module named 'absent'")


def test_an_evicted_pod_has_time_to_drain_until_it_is_stopped(bed, driver):
    driver.launch("import signal; signal.pause()")  # As process 1, it ignores SIGTERM.
    wait_for(lambda: driver.call("list")[NODE].stage is Stage.RUNNING)
    bed.evict(NODE)
    assert driver.reason(Stage.LEAVING).startswith("EvictionByEvictionAPI")
    assert bed.pods()[NODE].metadata.deletionGracePeriodSeconds == 3600
    driver.launch()
    driver.call("stop", NODE)
    assert bed.pods()[NODE].metadata.deletionGracePeriodSeconds == 10


def test_check_names_missing_permissions(bed, driver):
    driver.call("check")
    with pytest.raises(PermissionError, match=r"may not create pods, .*create secrets"):
        Driver(bed, kubeconfig=bed.login("default")).call("check")


@pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")
@pytest.mark.parametrize("deployment", ["kubernetes"], indirect=True)
@pytest.mark.parametrize(
    ("container", "reason"),
    [
        ({"image": "localhost/absent:1"}, "localhost/absent:1"),
        ({"resources": {"requests": {"cpu": "20m"}, "limits": {"memory": "12Mi"}}}, "OOMKilled"),
        ({"resources": {"requests": {"cpu": 10_000}}}, "Insufficient cpu"),
        ({"command": ["absent-wrapper"]}, '"absent-wrapper": executable file not found'),
    ],
    ids=["image", "memory", "room", "command"],
)
def test_the_reason_reaches_why_and_no_pod_is_left(deployment, container, reason):
    bed = deployment.bed
    bed.write_template(**container)
    client = deployment.start(deployment.table(plain=True))
    future = client.submit(abs, -1)
    wait_for(lambda: reason in client.why(future), reason, every_s=0.05)
    assert future.cancel()
    deployment.wait_until_empty()
    wait_for(lambda: not bed.secrets(), "the Secrets to be collected")
