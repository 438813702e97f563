"""Puts a run in PID, mount and network namespaces of its own.

The kernel then does the cleaning up, even after kill -9: when the run ends, so does every process
in it, stopped or not, and the hosts' namespaces go with the mounts that name them. A run also
cannot see, and so cannot signal, any process that it did not start.
"""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The shell stays as process 1, to reap orphans.
_INIT = 'mkdir -p /run/netns && mount -t tmpfs chaos /run/netns && "$@"; exit $?'


def obstacle():
    """Why this machine cannot do a run, or None."""
    if sys.platform != "linux":
        return "it needs Linux"
    if os.geteuid() != 0:
        return "it needs root"
    for program in ("ip", "nft", "unshare", "nsenter"):
        if shutil.which(program) is None:
            return f"it needs the program {program}"
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return f"it needs namespaces: {trial.stderr.strip()}" if trial.returncode else None


def run(module, *args):
    """The exit code of the module, which must call `end_with_parent`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("EBBTIDE_")}
    paths = [Path(__file__).parents[1], *filter(None, env.get("PYTHONPATH", "").split(":"))]
    env["PYTHONPATH"] = ":".join(map(os.path.abspath, paths))
    command = [*_UNSHARE, "sh", "-c", _INIT, "init", sys.executable, "-u", "-m", module]
    with subprocess.Popen(
        [*command, *map(str, args)], stdin=subprocess.PIPE, env=env, start_new_session=True
    ) as process:
        return process.wait()


def end_with_parent():
    def watch():
        os.read(0, 1)  # Nothing is written, so this returns when the parent lets go or dies.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
