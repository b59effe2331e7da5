"""Find a model in a folder or on the hub, and fetch only what is needed of it."""

from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import get_safetensors_metadata, snapshot_download
from huggingface_hub.utils import tqdm

from ..errors import PolarError, one_line
from ..formats.format import SHARDS

_SMALL_FILES = [
    *("*.json", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jinja"),
    *("LICEN[CS]E*", "NOTICE*", "USE_POLICY*", "README.md"),
]
# Subfolders hold other formats of the same model, apart from further chat templates.
_SUBFOLDERS = [f"*/*.{suffix}" for suffix in ("json", "py", "model", "txt", "safetensors")]


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def locate(model: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    """The local folder of a path or a hub id. `weights=False` fetches only the small files."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise PolarError(f"{path} is a file. Give a folder with config.json and safetensors.")
    try:
        if weights:
            return Path(_snapshot(model, revision, [*_SMALL_FILES, SHARDS]))
        return Path(_snapshot(model, revision, _SMALL_FILES, tqdm_class=_NoBar))
    except PolarError as error:
        # Offline, a snapshot that another program fetched lacks files that we can do without.
        cached = getattr(error.__cause__, "snapshot_path", None)
        if cached and any(Path(cached).glob(SHARDS if weights else "config.json")):
            return Path(cached)
        raise


def download_bytes(model: str | Path, revision: str | None = None) -> int:
    """The bytes of weights that `locate` has still to fetch."""
    if Path(model).expanduser().exists():
        return 0
    try:
        files = _snapshot(model, revision, [SHARDS], dry_run=True, tqdm_class=_NoBar)
    except PolarError:
        # A dry run needs the hub. Without it the weights are cached, or this says why not.
        locate(model, revision)
        return 0
    return sum(file.file_size for file in files if file.will_download)


def remote_dtypes(model: str | Path, revision: str | None) -> dict[str, str] | None:
    """Each tensor's safetensors dtype, from the headers on the hub, if they can be had."""
    try:
        files = get_safetensors_metadata(str(model), revision=revision).files_metadata.values()
    except Exception:  # The download that follows says what is wrong.
        return None
    return {name: tensor.dtype for file in files for name, tensor in file.tensors.items()}


def _snapshot(model: str | Path, revision: str | None, patterns: list[str], **options: Any) -> Any:
    try:
        return snapshot_download(
            str(model),
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=_SUBFOLDERS,
            **options,
        )
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise PolarError(_hub_failure(model, revision, error)) from error


def _hub_failure(model: str | Path, revision: str | None, error: Exception) -> str:
    match error:
        case hub.HFValidationError():
            return f"There is no folder {model}, and it is not a hub id (owner/name)."
        case hub.GatedRepoError():
            return (
                f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
                "then run `hf auth login`."
            )
        case hub.RepositoryNotFoundError():
            return (
                f"There is no folder or hub model {model}. Check the spelling; "
                "if it is private, run `hf auth login`."
            )
        case hub.RevisionNotFoundError():
            return f"{model} has no revision {revision!r}. Give a branch, a tag or a commit."
        case hub.LocalEntryNotFoundError():
            return (
                f"{model} is not a folder or in the cache, and the hub cannot be reached. "
                "Check the spelling, the connection and HF_HUB_OFFLINE."
            )
    return f"Could not download {model}: {one_line(error)}. Run the command again to resume."
