"""The dashboard's process. It is a client of the head, so a slow page holds up no decision."""

import importlib.util
import subprocess
import sys

from ebbtide.model.errors import ConfigError
from ebbtide.model.launch import python_command
from ebbtide.wire import addresses


class Dashboard:
    """It holds no token: each visitor brings one. It ends with the process that started it."""

    def __init__(self, head: str, listen: str) -> None:
        if importlib.util.find_spec("aiohttp") is None:
            raise ConfigError("the dashboard needs aiohttp: install ebbtide's dashboard extra")
        with addresses.listen(listen) as listener:
            self.url = f"http://{addresses.of(listener)}/"
            self._process = subprocess.Popen(
                python_command("ebbtide.dashboard.main", (listener.fileno(), head), sys.executable),
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        self._process.kill()
        with self._process:
            self._process.wait()
