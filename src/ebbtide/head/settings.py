from msgspec import Struct


class HeadSettings(Struct, frozen=True):
    # Losing a node reruns its calls, so silence is given the benefit of the doubt for a while.
    heartbeat_timeout: float = 15.0
    # How long work that nothing fits waits for a node that does. Zero on a private cluster.
    fit_timeout: float = 300.0
    # A node that has not heard from the head for this long exits. So a silent node's actors can
    # be restarted after it, with no risk of two copies.
    orphan_timeout: float = 120.0

    @property
    def heartbeat_s(self) -> float:
        return min(1.0, self.heartbeat_timeout / 4)
