import importlib
import json
import os
from pathlib import Path

import pytest
from support import wait_for

from providers import require

TESTS = Path(__file__).parent.parent


class Deployment:
    """A head and one type of node, `work`, whose provider logs its calls and can misbehave."""

    def __init__(self, bed, standing):
        self.bed, self.standing, self.folder = bed, standing, standing.folder
        standing.address = f"{bed.host}:0"
        package = self.folder / "site/unreliable-1.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: unreliable\nVersion: 1\n")
        (package / "entry_points.txt").write_text(
            "[ebbtide.providers]\nunreliable = providers.unreliable:Unreliable\n"
        )
        (self.folder / "calls").touch()
        path = [package.parent, TESTS, (os.environ | bed.env).get("PYTHONPATH", "")]
        standing.env = bed.env | {
            "PYTHONPATH": os.pathsep.join(filter(None, map(str, path))),
            "UNRELIABLE_FOLDER": str(self.folder),
            "UNRELIABLE_PROVIDER": bed.provider,
        }

    def table(self, plain=False, **keys):
        name = self.bed.provider if plain else "unreliable"
        keys = {"name": "work", "provider": name, "cpu": 1, "idle_timeout": 0.3} | keys
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        own = self.bed.settings().replace(f"[manager.{self.bed.provider}", f"[manager.{name}")
        return f"[[manager]]\n{lines}{own}\n"

    def start(self, config, apart=False):
        self.head = self.standing.head("heartbeat_timeout = 8\n" + ("" if apart else config))
        self.bed.prepare(self.standing.create_token)
        if apart:
            (self.folder / "manager.toml").write_text(config)
            self.token = self.standing.create_token("login", "manager")
            self.start_manager()
        self.client = self.standing.client()
        wait_for(lambda: self.client.status().managers, "the manager")
        return self.client

    def start_manager(self):
        options = "--config", self.folder / "manager.toml", "--address", self.standing.address
        self.manager = self.standing.spawn(
            "manager", *options, state=None, EBBTIDE_TOKEN=self.token
        )

    def fault(self, *names):
        for name in names:
            (self.folder / name).touch()

    def calls(self, kind):
        logged = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call[-1] for call in logged if call[0] == kind]

    def ids(self, *states):
        return {node.id for node in self.client.status().nodes if node.state in states}

    def wait_until_empty(self):
        def empty():
            return not self.client.status().nodes and not self.bed.held()

        wait_for(empty, "every node to go", patience_s=90, every_s=0.05)


@pytest.fixture(params=["local", "kubernetes", "slurm", "ecs", "symphony"])
def deployment(request, tmp_path, standing):
    module = importlib.import_module(f"providers.{request.param}_bed")
    kind = getattr(module, f"{request.param.capitalize()}Bed")
    require(kind)
    bed = kind(tmp_path)
    deployment = Deployment(bed, standing)
    yield deployment
    if client := getattr(deployment, "client", None):
        client._session.shutdown(wait=True, abort=True)
    standing.kill()
    bed.close()
