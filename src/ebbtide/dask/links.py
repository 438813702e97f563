"""Where the scheduler and its workers listen, and who may connect."""

# mypy: allow-untyped-calls

import asyncio
import copy
import ipaddress
import socket
from typing import Any

from distributed import Scheduler, Security
from distributed.comm.addressing import unparse_host_port

from ebbtide import ConfigError

LOOPBACK = "127.0.0.1"
# Dask always starts an HTTP server, which has no authentication.
PRIVATE_HTTP = f"{LOOPBACK}:0"


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(f"the host {host!r} does not resolve: {error}") from None
    return ipaddress.ip_address(min(found)[4][0])  # IPv4 first.


def _own_address_towards(node: str) -> str:
    """Read from the routing table: connecting a UDP socket sends nothing."""
    address = resolve(node)
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((str(address), 9))
        return str(route.getsockname()[0])


class Links:
    """Dask's clients come in on loopback, with TLS. The port for workers opens with the first
    lease, as only that shows whether the nodes are on this machine."""

    def __init__(self, host: str | None, tls: bool) -> None:
        if host is not None and resolve(host).is_unspecified:
            raise ValueError(f"host must be an address at which nodes reach us, not {host!r}")
        self._host = host and str(resolve(host))
        self._tls = tls
        self._address: str | None = None
        self._opening = asyncio.Lock()
        # One throwaway certificate, which both ends of a TLS link must hold. A TLS port always
        # demands it; `require_encryption` only forbids plain links besides.
        self._strict = Security.temporary()
        self.security = copy.copy(self._strict)
        self.security.require_encryption = False

    async def admit(self, scheduler: Scheduler, node: str) -> tuple[str, dict[str, Any]]:
        """The scheduler's address for a worker on the host `node`, and that worker's options."""
        node_is_local = (await asyncio.to_thread(resolve, node)).is_loopback
        async with self._opening:
            host = self._host or await asyncio.to_thread(_own_address_towards, node)
            private = ipaddress.ip_address(host).is_loopback
            if private and not node_is_local:
                raise ConfigError(
                    f"a Dask worker on {node} cannot reach the scheduler at {host}: "
                    "pass host=, with an address of this machine that every node reaches"
                )
            protocol = "tcp" if private and not self._tls else "tls"
            if self._address is None:
                await scheduler.listen(
                    f"{protocol}://{unparse_host_port(host)}:0",
                    allow_offload=False,
                    handshake_overrides={"pickle-protocol": 4, "compression": None},
                    **self.security.get_listen_args("scheduler"),
                )
                self._host, self._address = host, scheduler.listeners[-1].contact_address
        return self._address, {
            # A node that we reach on loopback is this machine, which its peers know as `host`.
            "host": host if node_is_local else node,
            "protocol": protocol,
            "security": self._strict if protocol == "tls" else self.security,
            "dashboard_address": PRIVATE_HTTP,
        }
