"""The warm-up task. It stands alone so that a worker which runs it need not import the harness."""

import os
import time


def report_pid(seconds: float) -> int:
    time.sleep(seconds)
    return os.getpid()
