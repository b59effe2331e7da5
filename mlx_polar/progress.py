"""Progress lines with the time left, on standard error."""

import logging
import math
import time

log = logging.getLogger("mlx_polar")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def gigabytes(size: float) -> str:
    """Of 10^9 bytes, to three figures or more."""
    return f"{size / 1e9:.{max(2 - math.floor(math.log10(max(size, 1e6) / 1e9)), 0)}f} GB"


class Progress:
    """Logs one phase of a job, at most once in `interval` seconds unless there is a remark."""

    def __init__(self, title: str, total: float, interval: float = 10):
        self.title, self.total, self.interval = title, total, interval
        self.done = 0.0
        self.started = self.shown = time.monotonic()
        log.info(title)

    def advance(self, amount: float = 1, remark: str = "") -> None:
        self.done += amount
        now = time.monotonic()
        if remark or now - self.shown > self.interval:
            self.shown = now
            left = (now - self.started) * max(self.total / self.done - 1, 0)
            percent = math.floor(100 * self.done / self.total + 1e-6)
            log.info(f"  {percent:3d}%  {duration(left):>6} left  {remark}".rstrip())
