"""The hidden folder in which a conversion grows, until one rename makes it the output."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from ..errors import PolarError
from ..progress import gigabytes
from ..quant.chunks import Tensors


class Workspace:
    """Named sets of tensors. Each has a checksum, so one that a crash damaged counts as missing."""

    def __init__(self, folder: Path):
        self.folder = folder

    def file(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def has(self, name: str) -> bool:
        try:
            return self._seal(name).read_bytes() == _checksum(self.file(name))
        except FileNotFoundError:
            return False

    def load(self, name: str) -> Tensors:
        mx.eval(tensors := mx.load(self.file(name)))
        return tensors

    def save(self, name: str, tensors: Tensors, lasting: bool = True) -> None:
        """Only what is `lasting` may be used after a restart."""
        mx.eval(tensors)
        self.folder.mkdir(parents=True, exist_ok=True)
        # Conversions that share the cache may save one name at once.
        mx.save_safetensors(draft := self.file(f"draft-{os.getpid()}"), tensors)
        if lasting:
            self._seal(name).write_bytes(_checksum(draft))
            _flush(draft)
            _flush(self._seal(name))
        draft.replace(self.file(name))

    def remove(self, pattern: str) -> None:
        for suffix in ("crc", "safetensors"):
            for file in self.folder.glob(f"{pattern}.{suffix}"):
                file.unlink()

    def within(self, name: str) -> Workspace:
        return Workspace(self.folder / name)

    def _seal(self, name: str) -> Path:
        return self.folder / f"{name}.crc"

    def staging(self) -> Path:
        """An empty folder in which to assemble the checkpoint."""
        shutil.rmtree(folder := self.folder / "staging", ignore_errors=True)
        folder.mkdir()
        return folder

    def clear(self) -> None:
        shutil.rmtree(self.folder)


def digest(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:16]


def check_output(path: str | Path) -> Path:
    """The output's real path, if nothing would be lost by writing there."""
    out = Path(path).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PolarError(f"{path} already exists. Choose another --mlx-path, or remove it.")
    if out.is_mount():
        raise PolarError(f"{path} is a mount point. Give --mlx-path a new folder inside it.")
    parent = _existing_parent(out)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise PolarError(f"Cannot write {path}: {parent} is not a folder that you may write in.")
    return out


def check_disk(path: Path, needed: float, advice: str) -> None:
    free = shutil.disk_usage(_existing_parent(path)).free
    if needed > free:
        raise PolarError(
            f"This needs about {gigabytes(needed)} of disk at {path}, and {gigabytes(free)} is "
            f"free. Free some space, or {advice}."
        )


def work_root(out: Path, rank: int = 0) -> Path:
    return out.with_name(f".{out.name}{f'.rank{rank}' if rank else ''}.partial")


@contextlib.contextmanager
def workspace(out: Path, identity: object, rank: int) -> Iterator[Workspace]:
    """Lock the output, and open the work that has exactly this `identity`, if any was left.

    Success deletes all work for the output. Anything else keeps what can be resumed.
    """
    root = work_root(out, rank)
    folder = root / digest(identity)
    root.mkdir(parents=True, exist_ok=True)
    lock = os.open(root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PolarError(f"Another conversion is writing {out}.") from None
        try:
            check_output(out)
            folder.mkdir(exist_ok=True)
            yield Workspace(folder)
            shutil.rmtree(root)
        except (OSError, RuntimeError) as error:
            # MLX reports a failed write as a RuntimeError.
            if isinstance(error, RuntimeError) and not str(error).startswith(("[write", "[save")):
                raise
            raise PolarError(
                f"Could not write the work for {out} ({error}). If the disk is full, "
                "free some space: the same command goes on where this one stopped."
            ) from error
        finally:
            for empty in (folder, root):
                with contextlib.suppress(OSError):
                    empty.rmdir()
    finally:
        os.close(lock)


@contextlib.contextmanager
def scratch_workspace() -> Iterator[Workspace]:
    """A workspace that leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        yield Workspace(Path(folder))


def publish(staging: Path, out: Path) -> None:
    """Renaming fails rather than replace anything but an empty folder."""
    for file in staging.rglob("*"):
        _flush(file)
    staging.rename(check_output(out))


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.resolve().parents if parent.exists())


def _checksum(file: Path) -> bytes:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            crc = zlib.crc32(block, crc)
    return str(crc).encode()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
