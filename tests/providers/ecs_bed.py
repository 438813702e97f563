"""The fake ECS, running each task's command as a real node."""

import importlib.util
import json
import sys

from providers.bed import Bed


class EcsBed(Bed):
    provider = "ecs"
    refusal = "Capacity is unavailable"

    def __init__(self, folder):
        from providers import ecs_fake  # It needs botocore, which `lacks` must be able to miss.

        super().__init__(folder)
        self.env = dict(ecs_fake.ENV)
        self.fake = ecs_fake.FakeEcs(folder)
        self._secret = ecs_fake.SECRET
        self.fake.secrets[self._secret] = "no head has made this token"

    @classmethod
    def lacks(cls):
        return None if importlib.util.find_spec("boto3") else "boto3 is not installed"

    def settings(self):
        table = self.fake.toml(capacity="fargate-spot", list_every=0.25, listing_lag=0.5)
        return f'memory = "2GiB"\npython = {json.dumps(sys.executable)}\n{table}'

    def prepare(self, create_token):
        self.fake.secrets[self._secret] = create_token("ecs-nodes", "node")

    def held(self):
        return [task.node for task in self.fake.live()]

    def _task(self, node):
        (task,) = [task for task in self.fake.live() if task.node == node]
        return task

    def kill(self, node):
        self.fake.kill(self._task(node))

    def evict(self, node):
        self.fake.interrupt(self._task(node), "SpotInterruption", "Your Spot Task was interrupted.")

    def stall(self, on):
        self.fake.stalled = on

    def refuse(self, on):
        self.fake.failures = [{"reason": f"{self.refusal} at this time."}] if on else []

    def close(self):
        self.fake.close()
