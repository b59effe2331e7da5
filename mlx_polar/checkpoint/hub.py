"""Publish a checkpoint on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..errors import PolarError, one_line
from ..progress import log

_NEW_REPOSITORY = {".gitattributes", "README.md"}
"""What the hub's own form may put in one."""


def check_upload(repo: str) -> None:
    """Refuse a repository in which anything would be overwritten."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise PolarError(f"--upload-repo must be a hub id (owner/name), not {repo!r}.") from error
    if not get_token():
        raise PolarError("--upload-repo needs a token. Run `hf auth login`.")
    api = HfApi()
    try:
        repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
        held = sorted(set(api.list_repo_files(repo)) - _NEW_REPOSITORY)
    except RepositoryNotFoundError:
        return
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise PolarError(f"Could not look at {repo}: {one_line(error)}.") from error
    if held:
        raise PolarError(f"{repo} already holds files, such as {held[0]}. Name a new repository.")


def upload(folder: Path, repo: str, source: str) -> None:
    """A new repository is public only if the source is a public hub model."""
    api, private = HfApi(), not _is_public(source)
    try:
        check_upload(repo)
        repo = api.create_repo(repo, private=private, exist_ok=True).repo_id
        api.upload_folder(repo_id=repo, folder_path=folder)
    except Exception as error:
        raise PolarError(
            f"Could not upload to {repo}: {one_line(error)}. "
            f"The checkpoint is safe in {folder}; `hf upload` can publish it."
        ) from error
    log.info(f"Uploaded to https://huggingface.co/{repo}")
    if private:
        log.warning(
            "The source is not public, so a new repository is private. To publish it, change its "
            f"visibility at https://huggingface.co/{repo}/settings"
        )


def _is_public(source: str) -> bool:
    try:
        return (
            not Path(source).expanduser().exists() and HfApi().model_info(source).private is False
        )
    except Exception:
        return False
