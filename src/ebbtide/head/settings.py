from msgspec import Struct


class HeadSettings(Struct, frozen=True):
    # Losing a node reruns its calls, so silence is given the benefit of the doubt for a while.
    heartbeat_timeout: float = 15.0
    # How long work that nothing fits waits for a node that does. Zero on a private cluster.
    fit_timeout: float = 300.0
    # A node that has not heard from the head for this long exits. So a silent node's actors can
    # be restarted after it, with no risk of two copies.
    orphan_timeout: float = 120.0
    # How long a client whose connection broke keeps its actors and groups.
    client_timeout: float = 10.0
    # How long preemptible work sees that it must make way, before it is cut off.
    preemption_notice: float = 5.0
    # With a store, everyone reconnects. Without one, a lost connection is final.
    durable: bool = False

    @property
    def heartbeat_s(self) -> float:
        return min(2.0, self.heartbeat_timeout / 8)

    @property
    def silence_s(self) -> float:
        """A silent head is left in time to rejoin another before being given up for dead."""
        return self.heartbeat_timeout / 2
