"""A worker's `sys.stdout` and `sys.stderr`, which reach the caller in order with its results."""

import io
from collections.abc import Callable
from typing import Any

from ebbtide.model.messages import INLINE_BYTES, Output


class Stream(io.RawIOBase):
    """Sends whole lines, so that lines from different workers do not mix."""

    def __init__(self, number: int, send: Callable[[Output], None]) -> None:
        self.pending = bytearray()
        self.name = f"<{'stdout' if number == 1 else 'stderr'}>"
        self._number = number
        self._send = send

    def as_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self, "utf-8", "backslashreplace", write_through=True)

    def detach_from_worker(self) -> None:
        """Write to the file descriptor from now on, which the node also reads."""
        self.pending = bytearray()
        self._send = self._write_directly

    def _write_directly(self, output: Output) -> None:
        with open(output.stream, "wb", closefd=False) as file:
            file.write(output.data)

    def close(self) -> None:
        """It outlives any one task, so no task may close it."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def write(self, data: Any) -> int:
        data = bytes(data)
        self.pending += data
        if data.endswith((b"\n", b"\r")) or len(self.pending) > INLINE_BYTES:
            self.flush()
        return len(data)

    def flush(self) -> None:
        data, self.pending = self.pending, bytearray()
        for start in range(0, len(data), INLINE_BYTES):
            self._send(Output(self._number, bytes(data[start : start + INLINE_BYTES])))
