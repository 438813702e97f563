"""The dashboard's process: it ends when its standard input does."""

import asyncio
import os
import socket
import sys

import msgspec
import uvloop
from aiohttp import web

from ebbtide.dashboard import routes
from ebbtide.dashboard.visitors import Visitors


def main() -> None:
    listener, head = msgspec.json.decode(sys.argv.pop(), type=tuple[int, str])
    os.chdir("/")  # A session needs a working folder, and the owner's may be removed.
    uvloop.run(_serve(socket.socket(fileno=listener), head))


async def _serve(listener: socket.socket, head: str) -> None:
    asyncio.get_running_loop().add_reader(0, os._exit, 0)  # It has nothing to save.
    visitors = Visitors(head)
    runner = web.AppRunner(routes.application(visitors), access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await visitors.close_idle_forever()
