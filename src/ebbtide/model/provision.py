"""What a provider says of its nodes, and of how it should be called."""

import math
from enum import StrEnum

from msgspec import Struct

# Set on a node whose provider will end it: how many seconds it has left when it starts.
TIME_LEFT_VARIABLE = "EBBTIDE_TIME_LEFT"
# Takes the place of EBBTIDE_TOKEN on a launched node, where that one cannot be overridden.
TRIAL_TOKEN_VARIABLE = "EBBTIDE_TRIAL_TOKEN"


class Stage(StrEnum):
    QUEUED = "queued"  # Not started yet, and may well start.
    BLOCKED = "blocked"  # Not started, and will not without a person: a bad image, say.
    RUNNING = "running"  # Also any state that the provider does not recognise.
    LEAVING = "leaving"  # Alive, but being stopped or taken away.
    ENDED = "ended"  # Nothing of it runs or costs anything.


class Sighting(Struct, frozen=True):
    stage: Stage
    reason: str = ""  # In the service's own words. Users see it in `why` and `status`.


class Cadence(Struct, frozen=True):
    """The limits of a service. The manager keeps to them, so a provider never sleeps or retries."""

    list_every_s: float = 10.0
    list_gap_s: float = 1.0  # The least time between listings, whatever hints there are.
    listing_lag_s: float = 0.0  # The longest that a new node may be missing from listings.
    calls_per_s: float = math.inf  # Launches, and apart from those, stops.
    burst: int = 1  # How many of either may go at once after a lull.
    parallel_calls: int = 16
    call_timeout_s: float = 180.0
