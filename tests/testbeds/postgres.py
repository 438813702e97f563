"""A throwaway PostgreSQL server, reached only by a socket in its own folder."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path


def programs():
    """The folder of PostgreSQL's server programs, or None."""
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and Path(found[-1]).parent


@contextlib.contextmanager
def server():
    """Yields the URL of an empty database."""
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)
        run = {
            "user": user,
            "cwd": folder,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        setup = ["--auth=trust", "--username=ebbtide", "--no-sync", "data"]
        subprocess.run([programs() / "initdb", *setup], check=True, **run)
        with subprocess.Popen(
            [programs() / "postgres", "-D", "data", "-k", folder, "-h", ""], **run
        ) as process:
            try:
                while subprocess.run(
                    [programs() / "pg_isready", "-h", folder, "-U", "ebbtide"], **run
                ).returncode:
                    assert process.poll() is None, "PostgreSQL did not start"
                    time.sleep(0.05)
                yield f"postgresql://ebbtide@/postgres?host={folder}"
            finally:
                process.send_signal(2)  # Its fast shutdown.
