"""Writes the seconds from importing a system to its first result.

A script apart from the rest, because whatever the harness had loaded would be free to the system.
"""

import sys
import time


def increment(value):
    return value + 1


def main(module, adapter, output):
    start = time.perf_counter()
    with getattr(__import__(module, fromlist=[adapter]), adapter).start_simply() as system:
        result = system.call(increment, 41)
        seconds = time.perf_counter() - start
    with open(output, "w") as file:
        print(result, seconds, file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
