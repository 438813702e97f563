"""Adapters to the engines that start machines. A provider launches, lists and stops, and no more.

Add one with an entry point in the group `ebbtide.providers` that names a subclass of `Provider`.
"""

from ebbtide.model.provision import Cadence, Sighting, Stage
from ebbtide.providers.base import Launch, LaunchRefused, Provider, Site, Throttled

__all__ = [
    "Cadence",
    "Launch",
    "LaunchRefused",
    "Provider",
    "Sighting",
    "Site",
    "Stage",
    "Throttled",
]
