"""A namespace of the real cluster that tests/testbeds/kubernetes.sh starts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml
from lightkube import ApiError, Client, KubeConfig, codecs
from lightkube.models.authentication_v1 import TokenRequestSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import (
    LimitRange,
    Namespace,
    Pod,
    PodEviction,
    ResourceQuota,
    Secret,
    ServiceAccountToken,
)
from support import wait_for

import ebbtide
from providers.bed import Bed

TESTS = Path(__file__).parent.parent
MANIFESTS = TESTS.parent / "deploy/kubernetes"


def host_python(pod_spec, *writable):
    """Have the first container run this Python and code. The only image is BusyBox."""
    code = [str(Path(ebbtide.__file__).parent.parent), str(TESTS)]
    paths = sorted({"/usr", sys.base_prefix, sys.prefix, *code, *map(str, writable)})
    container = pod_spec["containers"][0]
    container["image"] = os.environ["TESTBED_IMAGE"]
    container.setdefault("env", []).extend(
        [
            {"name": "PATH", "value": f"{Path(sys.executable).parent}:/usr/bin"},
            {"name": "PYTHONPATH", "value": ":".join(code)},
        ]
    )
    for number, path in enumerate(paths):
        name = f"host-{number}"
        pod_spec.setdefault("volumes", []).append({"name": name, "hostPath": {"path": path}})
        mount = {"name": name, "mountPath": path, "readOnly": Path(path) not in writable}
        container.setdefault("volumeMounts", []).append(mount)
    return pod_spec


class KubernetesBed(Bed):
    """Providers log in with the Role that ships in deploy/, so every test shows it is enough."""

    provider = "kubernetes"
    host = os.environ.get("TESTBED_HOST", "")
    refusal = "exceeded quota"

    def __init__(self, folder):
        super().__init__(folder)
        self.namespace = f"test-{os.urandom(4).hex()}"
        self.admin = Client(KubeConfig.from_file(os.environ["KUBECONFIG"]), self.namespace)
        self.admin.create(Namespace(metadata=ObjectMeta(name=self.namespace)))
        for item in codecs.load_all_yaml((MANIFESTS / "rbac.yaml").read_text()):
            self.admin.create(item)
        self.kubeconfig = self.login("ebbtide")
        self.template = folder / "pod.yaml"
        self.write_template()
        wait_for(lambda: isinstance(self._admission(), Pod), "the namespace to take pods")

    @classmethod
    def lacks(cls):
        if "TESTBED_IMAGE" not in os.environ:
            return "needs a cluster: run it under tests/testbeds/kubernetes.sh"

    def login(self, account):
        """The path of a kubeconfig for a service account."""
        request = ServiceAccountToken(metadata=ObjectMeta(), spec=TokenRequestSpec(audiences=[]))
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"] = {"token": self.admin.create(request, account).status.token}
        config["contexts"][0]["context"]["namespace"] = self.namespace
        path = self.folder / f"{account}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path

    def write_template(self, spec=(), **container):
        node = {"name": "node", "resources": {"requests": {"cpu": "20m", "memory": "32Mi"}}}
        pod_spec = host_python({"containers": [node]}, self.folder)
        node.update(container)
        self.template.write_text(yaml.safe_dump({"spec": pod_spec | dict(spec)}))

    def settings(self):
        return (
            f"python = {json.dumps(sys.executable)}\n"
            "[manager.kubernetes]\n"
            f"pod_template = {json.dumps(str(self.template))}\n"
            f"kubeconfig = {json.dumps(str(self.kubeconfig))}\n"
        )

    def kubectl(self, *args):
        command = ["kubectl", "--namespace", self.namespace, *args]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def pods(self):
        return {pod.metadata.name: pod for pod in self.admin.list(Pod)}

    def secrets(self):
        return list(self.admin.list(Secret))

    def held(self):
        """Ended pods too: nothing but the manager would ever delete them."""
        return list(self.pods())

    def kill(self, node):
        # Even a forced deletion begins with SIGTERM, which would be a notice.
        ctr = ["ctr", "--namespace", "k8s.io"]
        label = 'labels."io.kubernetes.{}"=={}'.format
        ours = [label("pod.namespace", self.namespace), label("pod.name", node)]
        query = ",".join([*ours, label("container.name", "node")])
        for found in subprocess.check_output([*ctr, "containers", "list", "-q", query]).split():
            subprocess.run([*ctr, "tasks", "kill", "-a", "-s", "KILL", found], capture_output=True)
        self._remove(Pod, node, grace_period=0)

    def evict(self, node):
        self.admin.create(PodEviction(metadata=ObjectMeta(name=node)), node)

    def stall(self, on):
        """Pods get a default request that no machine can meet."""
        limits = [{"type": "Container", "defaultRequest": {"ephemeral-storage": "1Ei"}}]
        self._switch(on, LimitRange, {"limits": limits}, "1Ei")

    def refuse(self, on):
        self._switch(on, ResourceQuota, {"hard": {"pods": "0"}}, self.refusal)

    def close(self):
        for node in self.pods():
            self.kill(node)
        self.admin.delete(Namespace, self.namespace)
        self.admin.close()

    def _switch(self, on, kind, spec, sign):
        if on:
            self.admin.apply(
                kind.from_dict({"metadata": {"name": "bed"}, "spec": spec}), field_manager="bed"
            )
        else:
            self._remove(kind, "bed")
        wait_for(lambda: (sign in str(self._admission())) == on, f"admission to see the {kind}")

    def _admission(self):
        """The pod that a launch would make, or the error. Admission reads caches that lag."""
        spec = {"containers": [{"name": "probe", "image": "probe"}]}
        try:
            probe = Pod.from_dict({"metadata": {"name": "probe"}, "spec": spec})
            return self.admin.create(probe, dry_run=True)
        except ApiError as error:
            return error

    def _remove(self, kind, name, **options):
        try:
            self.admin.delete(kind, name, **options)
        except ApiError as error:
            if error.status.code != 404:
                raise
