"""Tuning trials, each in a placement group of its own. Built on the public client API alone."""

from ebbtide.tune.allocation import Running, share_cpus
from ebbtide.tune.driver import run
from ebbtide.tune.pool import GroupPool
from ebbtide.tune.results import Result
from ebbtide.tune.runner import Trial
from ebbtide.tune.search import Study

__all__ = ["GroupPool", "Result", "Running", "Study", "Trial", "run", "share_cpus"]
