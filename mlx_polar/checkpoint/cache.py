"""Keep what was measured of a source, so that its next size need not measure it again."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..progress import gigabytes, log
from .workspace import Workspace, digest

MAX_BYTES = 10 * 10**9


def root() -> Path:
    return Path(os.environ.get("MLX_POLAR_CACHE") or "~/.cache/mlx-polar").expanduser()


@contextlib.contextmanager
def entry(identity: object, otherwise: Workspace) -> Iterator[Workspace]:
    """The measurements with exactly this identity. If the cache cannot be written, `otherwise`."""
    folder = root() / f"measured-{digest(identity)}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        os.utime(folder)
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        log.warning(f"Measurements are not kept: cannot write in {root()} ({error.strerror}).")
        yield otherwise
        return
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield Workspace(folder)
    finally:
        os.close(lock)
        _trim()
        if folder.exists():
            log.info(f"Measurements are kept in {folder} ({gigabytes(_size(folder))})")


def _trim() -> None:
    """Delete the entries that were used longest ago, but none that is in use."""
    with contextlib.suppress(OSError):  # Another conversion may be trimming too.
        total = 0
        for folder in sorted(root().glob("measured-*"), key=os.path.getmtime, reverse=True):
            total += (size := _size(folder))
            if total > MAX_BYTES or not size:
                total -= size
                lock = os.open(folder, os.O_RDONLY)
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                os.close(lock)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
