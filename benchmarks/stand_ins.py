"""Stand-in nodes, many to a process, for clusters that would not fit on one machine.

Each is ebbtide's own node state machine, speaking the real protocol over its own TCP sockets. Only
the workers are missing: nothing is forked, and a call that is dispatched runs forever.
"""

import argparse
import asyncio
import os
import sys

import uvloop

from benchmarks.systems.base import HOST
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.nodes import NodeInfo
from ebbtide.model.resources import offer_of
from ebbtide.node.machine import NodeMachine
from ebbtide.node.records import Dispatch, Fork, Kill, Revoke, Share
from ebbtide.wire import addresses, handshake, tokens
from ebbtide.wire.limits import raise_file_limit
from ebbtide.wire.redial import Redialer
from ebbtide.wire.shell import Shell

LABELS = {"kind": "stand-in"}


class StandIn(Shell[NodeMachine]):
    def __init__(self, machine: NodeMachine):
        super().__init__(machine)
        self.effects |= dict.fromkeys((Fork, Share, Dispatch), lambda command: None)
        # A workload holds its leases throughout, so losing a call must fail it.
        self.effects |= dict.fromkeys((Kill, Revoke), self._disturbed)

    def _disturbed(self, command: Kill | Revoke) -> None:
        self.exit(Exit(f"a running call was disturbed by {command}", planned=False))


async def join(heads: list[str], token: str, cpu: int) -> StandIn:
    listener = addresses.listen(f"{HOST}:0")
    info = NodeInfo(
        id=None,
        type="stand-in",
        total=offer_of(cpu, 0, f"{cpu}GiB", {}),
        labels=LABELS,
        address=addresses.of(listener),
        pid=os.getpid(),
    )
    node = StandIn(NodeMachine(info, manager=None, gpu_ids=[], now=Shell.now()))
    Redialer(node, heads, token)
    node.stop_on_errors()
    node.attach(await handshake.dial_any(heads, token), HEAD)
    node.spawn(node.serve(listener, None))
    node.step()
    return node


async def serve(heads: list[str], token: str, count: int, cpu: int) -> str:
    """Returns why the first of them to exit did so."""
    nodes = [await join(heads, token, cpu) for _ in range(count)]
    return (await next(asyncio.as_completed([node.exited for node in nodes]))).reason


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("cpu", type=int)
    parser.add_argument("--address", type=addresses.several, required=True)
    args = parser.parse_args()
    raise_file_limit()
    token = os.environ[tokens.TOKEN_VARIABLE]
    sys.exit(uvloop.run(serve(args.address, token, args.count, args.cpu)))


if __name__ == "__main__":
    main()
