"""ebbtide as it is deployed: a head and two nodes of one CPU, started by command, over TCP.

Two variants change only the links: TLS on all of them, or every call relayed by the head. Each
ends by checking the client's connections, since a switch that did nothing would flatter it.
"""

import gc
import os
import ssl
from contextlib import contextmanager
from typing import ClassVar

import psutil

from benchmarks.deployment import Deployment
from benchmarks.systems.base import WORKERS
from benchmarks.systems.ebbtide import Ebbtide
from benchmarks.trial import check


class EbbtideOverTcp(Ebbtide):
    variables: ClassVar[dict[str, str]] = {}

    @classmethod
    @contextmanager
    def start(cls):
        os.environ.update(cls.variables)  # A trial has its process to itself.
        with Deployment() as deployment:
            deployment.head()
            for _ in range(WORKERS):
                deployment.node()
            with deployment.client() as client:
                deployment.wait_for(lambda: len(client.nodes()) == WORKERS)
                yield cls(client)
                cls.check_links(psutil.Process().net_connections("tcp"), deployment)

    @staticmethod
    def check_links(links, deployment):
        pass


class EbbtideOverTls(EbbtideOverTcp):
    variables: ClassVar = {"EBBTIDE_TLS": "1"}

    @staticmethod
    def check_links(links, deployment):
        secure = {found.fileno() for found in gc.get_objects() if isinstance(found, ssl.SSLSocket)}
        check([link.fd in secure for link in links], [True] * (1 + WORKERS))


class EbbtideRelayed(EbbtideOverTcp):
    variables: ClassVar = {"EBBTIDE_RELAY": "1"}

    @staticmethod
    def check_links(links, deployment):
        peers = [f"{link.raddr.ip}:{link.raddr.port}" for link in links]
        check(peers, deployment.addresses * (1 + WORKERS))
