"""Ray, hosted on leased capacity."""

from ebbtide.ray.cluster import Cluster
from ebbtide.ray.fleet import RayNode

__all__ = ["Cluster", "RayNode"]
