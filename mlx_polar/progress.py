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
    return f"{size / 1e9:.3g} GB"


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
