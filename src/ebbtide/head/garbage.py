"""Keeping Python's garbage collector from stalling a large head.

A full collection walks every object, which takes half a second at 10,000 nodes. So what survives
one is left out of the next, and only now and then is everything looked at again.
"""

import gc
import time

THAW_EVERY_S = 3600.0
_OLDEST = 2


def collect_in_steps() -> None:
    thawed_at = time.monotonic()

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal thawed_at
        if info["generation"] != _OLDEST:
            return
        if phase == "stop":
            gc.freeze()
        elif time.monotonic() > thawed_at + THAW_EVERY_S:
            thawed_at = time.monotonic()
            gc.unfreeze()

    gc.freeze()
    gc.callbacks.append(watch)
