"""Hosts on a bridge that can drop what one sends to another.

The bridge is in the enclosure's network namespace, which has no way out.
"""

import os
import subprocess
from collections import Counter

_RULES = """
table bridge chaos {
    set cuts { type ipv4_addr . ipv4_addr; }
    chain forward {
        type filter hook forward priority 0;
        ip saddr . ip daddr @cuts drop
    }
}
"""


def _run(script, *command):
    subprocess.run(command, input=script, text=True, check=True)


def _ip(*lines, namespace=None):
    _run("\n".join(lines), "ip", *(("-netns", namespace) if namespace else ()), "-batch", "-")


class Network:
    def __init__(self, hosts):
        self.addresses = {host: f"10.77.0.{n}" for n, host in enumerate(hosts, 2)}
        self._prefix = f"chaos-{os.urandom(4).hex()}-"
        self._cuts = Counter()  # Partitions overlap, and a link heals with the last of them.
        _ip(
            "link set dev lo up",
            "link add name switch type bridge",
            "address add 10.77.0.1/24 dev switch",  # The harness's own, which is never cut off.
            "link set dev switch up",
        )
        for host, address in self.addresses.items():
            namespace = self._prefix + host
            _ip(
                f"netns add {namespace}",
                f"link add name to-{host} type veth peer name eth0 netns {namespace}",
                f"link set dev to-{host} master switch up",
            )
            _ip(
                "link set dev lo up",
                f"address add {address}/24 dev eth0",
                "link set dev eth0 up",
                namespace=namespace,
            )
        _run(_RULES, "nft", "-f", "-")

    def on(self, host, *command):
        return ["nsenter", f"--net=/run/netns/{self._prefix}{host}", *map(str, command)]

    def cut(self, links):
        """Drop packets on each of these (sender, receiver) pairs."""
        self._cuts += Counter(links)
        self._apply()

    def heal(self, links):
        self._cuts -= Counter(links)
        self._apply()

    def _apply(self):
        pairs = (f"{self.addresses[a]} . {self.addresses[b]}" for a, b in self._cuts)
        added = "".join(f"add element bridge chaos cuts {{ {pair} }}\n" for pair in pairs)
        _run(f"flush set bridge chaos cuts\n{added}", "nft", "-f", "-")
