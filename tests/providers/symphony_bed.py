import json
import sys

from providers.bed import Bed
from providers.fake_symphony.grid import PASSWORD, USER, Grid


class SymphonyBed(Bed):
    provider = "symphony"
    refusal = "Application ebbtide is disabled"

    def __init__(self, folder):
        super().__init__(folder)
        self.grid = Grid(folder)
        self.env = self.grid.env | {"EBBTIDE_SYMPHONY_PASSWORD": PASSWORD}

    @classmethod
    def lacks(cls):
        return None if sys.platform == "linux" else "the Symphony service runs only on Linux"

    def settings(self):
        return f"""
python = {json.dumps(sys.executable)}

[manager.symphony]
application = "{self.grid.application}"
user = "{USER}"
journal = {json.dumps(str(self.folder / "journal"))}
"""

    def held(self):
        return self.grid.busy()

    def kill(self, node):
        self.grid.kill_task(self.grid.session(node))

    def evict(self, node):
        self.grid.suspend(self.grid.session(node))

    def stall(self, on):
        self.grid.stalled = on

    def refuse(self, on):
        self.grid.rejections = {"connect": self.refusal} if on else {}

    def close(self):
        self.grid.close()
