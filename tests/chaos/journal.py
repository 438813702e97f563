"""One file that every process appends to, so that its order is the order of events."""

import contextlib
import json
import os
import time
from pathlib import Path


class Journal:
    def __init__(self, folder):
        self.path = str(Path(folder, "journal"))

    def note(self, event, **details):
        record = {"event": event, **details, "pid": os.getpid(), "at": round(time.monotonic(), 3)}
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            # The newline comes first, so a write that kill -9 cuts short spoils no other.
            os.write(file, f"\n{json.dumps(record)}".encode())
        finally:
            os.close(file)

    def read(self):
        records = []
        with open(self.path) as lines:
            for line in lines:
                with contextlib.suppress(json.JSONDecodeError):
                    records.append(json.loads(line))
        return records
