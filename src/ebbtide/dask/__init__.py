"""Dask on leased capacity, with resizing that loses nothing."""

try:
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError("ebbtide.dask needs Dask: install ebbtide's dask extra") from error

from ebbtide.dask.cluster import Cluster

__all__ = ["Cluster"]
