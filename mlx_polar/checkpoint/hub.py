"""Publish a checkpoint on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..errors import PolarError, one_line
from ..progress import log


def check_upload(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise PolarError(f"--upload-repo must be a hub id (owner/name), not {repo!r}.") from error
    if not get_token():
        raise PolarError("--upload-repo needs a token. Run `hf auth login`.")


def upload(folder: Path, repo: str) -> None:
    """Make the repository if need be. One that holds a model is left alone."""
    retry = f"The checkpoint is safe in {folder}; `hf upload` can publish it."
    api = HfApi()
    try:
        repo = api.create_repo(repo, exist_ok=True).repo_id
        taken = any(name.endswith(".safetensors") for name in api.list_repo_files(repo))
        if not taken:
            api.upload_folder(repo_id=repo, folder_path=folder)
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise PolarError(f"Could not upload to {repo}: {one_line(error)}. {retry}") from error
    if taken:
        raise PolarError(f"{repo} already holds a model, whose shards would mix with ours. {retry}")
    log.info(f"Uploaded to https://huggingface.co/{repo}")
