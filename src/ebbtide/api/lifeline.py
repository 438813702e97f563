"""Servers in processes of their own, which end when their standard input closes."""

import socket
import subprocess
import sys
from collections.abc import Mapping

from ebbtide.model.launch import python_command


def spawn(
    module: str, listener: socket.socket, argument: object, env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        python_command(module, (listener.fileno(), argument), sys.executable),
        env=env,
        stdin=subprocess.PIPE,  # Its lifeline: the kernel closes it if we are killed.
        bufsize=0,
        pass_fds=[listener.fileno()],
        start_new_session=True,  # Ctrl-C at a prompt interrupts a wait, not the server.
    )


def disown(process: subprocess.Popen[bytes]) -> None:
    """In a forked child, whose copy of the lifeline would keep the server alive."""
    assert process.stdin is not None
    process.stdin.close()
    process.returncode = 0  # Not this process's child, so there is nothing to wait for.
