"""Stand-ins so light that one process holds ten thousand: the real protocol, handshake and sockets,
but no node state machine. Each grants every lease, and with `--churn` ends it at once.

A line on standard input makes it print how many leases it has granted and how many it holds, how
many of its nodes are connected, and how many were dismissed.
"""

import argparse
import asyncio
import mmap
import os
import random
import sys
import time

import uvloop
from msgspec import structs

from ebbtide.model import messages as m
from ebbtide.model.errors import ClusterUnavailable
from ebbtide.model.nodes import NodeInfo
from ebbtide.model.resources import offer_of
from ebbtide.wire import handshake, tokens
from ebbtide.wire.limits import raise_file_limit
from ebbtide.wire.link import READ_BYTES, Link
from ebbtide.wire.redial import REDIAL_TIMEOUT_S

SCRATCH = memoryview(mmap.mmap(-1, READ_BYTES))


class LightNode:
    granted = dismissed = 0

    def __init__(self, head, token, cpu, churn):
        self.head, self.token, self.churn = head, token, churn
        self.info = NodeInfo(None, "light", offer_of(cpu, 0, f"{cpu}GiB", {}), {}, "127.0.0.1:9", 0)
        self.leases, self.seen, self.epoch, self.link, self.timer = {}, 0, 0, None, None

    async def connect(self):
        while True:
            try:
                sock = await handshake.dial(self.head, self.token, timeout_s=REDIAL_TIMEOUT_S)
                break
            except ClusterUnavailable:
                await asyncio.sleep(0.5 * random.uniform(0.5, 1.5))
        self.link = Link(sock, SCRATCH, self.hear, self.lost)
        holdings = m.Holdings(self.seen, list(self.leases.values()), [], [], [])
        self.link.send(m.Join(self.info, self.epoch, holdings if self.epoch else None))

    def lost(self):
        self.link = None
        if self.timer:
            self.timer.cancel()
        self.task = asyncio.create_task(self.connect())

    def hear(self, messages):
        for message in messages:
            if type(message) is m.Propose:
                LightNode.granted += len(message.proposals)
                self.seen = message.proposals[-1].lease
                if self.churn:
                    self.link.send(m.Heartbeat(None, self.seen, [], 0.0, []))
                else:
                    self.leases |= {proposal.lease: proposal for proposal in message.proposals}
            elif type(message) is m.Welcome:
                self.info = structs.replace(self.info, id=message.id)
                self.token, self.epoch = message.token, message.epoch
                self.beat(message.heartbeat_s)
            elif type(message) is m.Dismiss:
                LightNode.dismissed += 1

    def beat(self, interval):
        self.link.send(m.Heartbeat(None, self.seen, None, time.monotonic(), []))
        self.timer = asyncio.get_running_loop().call_later(interval, self.beat, interval)


async def serve(args):
    token = os.environ[tokens.TOKEN_VARIABLE]
    nodes = [LightNode(args.address, token, args.cpu, args.churn) for _ in range(args.count)]
    for first in range(0, len(nodes), 100):
        await asyncio.gather(*(node.connect() for node in nodes[first : first + 100]))
    while await asyncio.to_thread(sys.stdin.readline):
        held = sum(len(node.leases) for node in nodes)
        connected = sum(node.link is not None for node in nodes)
        print(LightNode.granted, held, connected, LightNode.dismissed, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("cpu", type=int)
    parser.add_argument("--churn", action="store_true")
    parser.add_argument("--address", required=True)
    raise_file_limit()
    uvloop.run(serve(parser.parse_args()))
