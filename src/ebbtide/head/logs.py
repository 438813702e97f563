"""What jobs have printed. Each log keeps its end, and the oldest logs make way for new ones."""

from ebbtide.model.messages import MAX_LOG_BYTES

MAX_TOTAL_BYTES = 64 * MAX_LOG_BYTES
PAGE_BYTES = 32 * 1024  # A log is stored in pages, so that a line rewrites only the last.
MAX_READ_PAGES = 32


class Logs:
    def __init__(self) -> None:
        self.pages: dict[str, dict[int, bytes]] = {}  # By job and offset.
        self.changed: set[tuple[str, int]] = set()
        self._total = 0

    def end(self, job: str) -> int:
        offset, data = next(reversed(self.pages.get(job, {}).items()), (0, b""))
        return offset + len(data)

    def append(self, job: str, offset: int, data: bytes) -> None:
        """What is repeated is left out. A gap means that the job wrote more than a log holds."""
        end = self.end(job)
        if offset > end:
            self.drop(job)
        data, offset = data[max(0, end - offset) :], max(offset, end)
        if not data:
            return
        pages = self.pages[job] = self.pages.pop(job, {})
        self._total += len(data)
        if pages and len(pages[last := next(reversed(pages))]) < PAGE_BYTES:
            data, offset = pages[last] + data, last
        for start in range(0, len(data), PAGE_BYTES):
            pages[offset + start] = data[start : start + PAGE_BYTES]
            self.changed.add((job, offset + start))
        while len(pages) > MAX_LOG_BYTES // PAGE_BYTES + 1:
            self._remove(job, next(iter(pages)))
        while self._total > MAX_TOTAL_BYTES:
            self.drop(next(iter(self.pages)))

    def read(self, job: str, offset: int) -> tuple[int, bytes]:
        """From that offset or, if that has been dropped, from the first that has not."""
        pages = [(at, d) for at, d in self.pages.get(job, {}).items() if at + len(d) > offset]
        start = pages[0][0] if pages else offset
        data = b"".join(data for _, data in pages[:MAX_READ_PAGES])
        return max(start, offset), data[max(0, offset - start) :]

    def drop(self, job: str) -> None:
        for offset in list(self.pages.get(job, ())):
            self._remove(job, offset)
        self.pages.pop(job, None)

    def _remove(self, job: str, offset: int) -> None:
        self._total -= len(self.pages[job].pop(offset))
        self.changed.add((job, offset))
