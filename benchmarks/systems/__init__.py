"""The systems under test. Each is imported only by its own trials, which weigh and time imports."""

import importlib
from collections import namedtuple

Entry = namedtuple("Entry", "module adapter package")

SYSTEMS = {
    "ebbtide": Entry("ebbtide", "Ebbtide", package="ebbtide"),
    "ebbtide-tcp": Entry("ebbtide_tcp", "EbbtideOverTcp", package="ebbtide"),
    "ebbtide-tls": Entry("ebbtide_tcp", "EbbtideOverTls", package="ebbtide"),
    "ebbtide-relay": Entry("ebbtide_tcp", "EbbtideRelayed", package="ebbtide"),
    "pool": Entry("stdlib", "ProcessPool", package=None),
    "mp-pool": Entry("stdlib", "MultiprocessingPool", package=None),
    "ray": Entry("ray", "Ray", package="ray"),
    "dask": Entry("dask", "Dask", package="distributed"),
    "scaler": Entry("scaler", "Scaler", package="scaler"),
}

EBBTIDE = ("ebbtide", "ebbtide-tcp")
CLUSTER_PEERS = ("ray", "dask", "scaler")


def load_system(name: str) -> type:
    entry = SYSTEMS[name]
    return getattr(importlib.import_module(f"{__name__}.{entry.module}"), entry.adapter)
