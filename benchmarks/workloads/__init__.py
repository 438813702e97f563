"""The workloads. Each module is also a script: the `__main__` of its own trials."""

import importlib

from benchmarks.spec import Workload

MODULES = (
    "calls",
    "variety",
    "footprint",
    "elastic",
    "stateful",
    "recovery",
    "churn",
    "launching",
    "slurm",
    "sharing",
    "tuning",
    "scale",
    "dashboard",
    "commands",
    "grid_search",
    "hosted_dask",
    "hosted_ray",
)


def load_workloads() -> dict[str, Workload]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in MODULES)
    return {workload.name: workload for module in modules for workload in module.WORKLOADS}
