from msgspec import Struct


class HeadSettings(Struct, frozen=True):
    # Losing a node reruns its calls, so silence is given the benefit of the doubt for a while.
    heartbeat_timeout: float = 15.0
    # How long work that nothing fits waits for a node that does. Zero on a private cluster.
    fit_timeout: float = 300.0

    @property
    def heartbeat_s(self) -> float:
        return min(1.0, self.heartbeat_timeout / 4)
