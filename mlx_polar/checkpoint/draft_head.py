"""Write a source's head for multi-token prediction (MTP) as mlx-vlm's drafter."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

lazy from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter

from ..errors import PolarError, one_line
from .files import without_paths
from .workspace import check_output, publish


def check(folder: Path, out: Path) -> Any:
    """mlx-vlm's splitter for a source, if the drafter can be written beside `out`."""
    check_output(_beside(out))
    if (splitter := detect_mtp_splitter(folder)) is None:
        raise PolarError(
            "--mtp needs a source with an MTP head of a kind that mlx-vlm drafts with."
        )
    return splitter


def write(folder: Path, out: Path, bits: int | None, group_size: int) -> None:
    """Plainly rounded: a drafter's errors cost only speed."""
    draft = Path(tempfile.mkdtemp(dir=out.parent, prefix=f".{out.name}-mtp"))
    try:
        check(folder, out).split(
            str(folder), str(draft / "mtp"), q_bits=bits, q_group_size=group_size
        )
        for file in (draft / "mtp").glob("*config.json"):
            file.write_text(json.dumps(without_paths(json.loads(file.read_bytes())), indent=2))
        publish(draft / "mtp", _beside(out))
    except (ValueError, KeyError) as error:
        raise PolarError(f"Wrote {out}, but not its MTP head: {one_line(error)}.") from error
    finally:
        shutil.rmtree(draft)


def _beside(out: Path) -> Path:
    return out.with_name(f"{out.name}-mtp")
