"""Only `soamcontrol session kill APPLICATION:SESSION`."""

import os
import sys
from multiprocessing.connection import Client

noun, verb, target = sys.argv[1:]
assert (noun, verb) == ("session", "kill")
with Client(os.environ["FAKE_SYMPHONY"]) as link:
    link.send(("soamcontrol", *target.split(":")))
    sys.exit(link.recv()[1])
