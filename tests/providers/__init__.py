"""The providers, each against its service or a fake of it."""

import os

import pytest

# Names the providers whose tests must run, so that CI cannot pass by skipping them.
REQUIRED_VARIABLE = "EBBTIDE_REQUIRE"


def require(bed):
    if reason := bed.lacks():
        if bed.provider in os.environ.get(REQUIRED_VARIABLE, "").split(","):
            pytest.fail(f"the {bed.provider} tests must run here, but {reason}")
        pytest.skip(reason)
