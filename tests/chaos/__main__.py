"""Run a cluster under seeded faults, and check what its calls did. Needs root on Linux."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from chaos import enclosure


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--keep", action="store_true", help="keep the logs even if it passes")
    options = parser.parse_args()
    if reason := enclosure.obstacle():
        sys.exit(f"cannot run: {reason}")
    folder, code = Path(tempfile.mkdtemp(prefix="ebbtide-chaos-")), 1
    try:
        code = enclosure.run("chaos.run", folder, options.seed, options.faults)
    finally:
        if code or options.keep:
            print(f"The journal and logs are in {folder}")
        else:
            shutil.rmtree(folder)
    sys.exit(code)


main()
