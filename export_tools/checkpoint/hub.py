"""Finds the files that a checkpoint names, on disk or on the Hugging Face Hub."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    DryRunError,
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from praxis_ros.errors import PraxisError

REPOSITORY_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(@(?P<revision>[^:]+))?(:(?P<file>.+))?")


def download_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def fetch_folder(reference: str, what: str, patterns: list[str] | None = None) -> Path:
    """A local folder, or the download of `owner/name[@revision]`, limited to `patterns`."""
    path = Path(reference).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise PraxisError(f"{what} {reference} is a file. Give the folder that holds it.")
    with _repository(reference, what) as (repository, revision, _):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))


def fetch_file(reference: str, what: str, default_name: str) -> Path:
    """A local file, or the download of `owner/name[@revision][:file]`."""
    path = Path(reference).expanduser()
    if path.is_file():
        return path
    with _repository(reference, what) as (repository, revision, name):
        return Path(hf_hub_download(repository, name or default_name, revision=revision))


def missing_bytes(reference: str, what: str, default_name: str | None = None) -> dict[str, int]:
    """The bytes that a fetch would download, by file. With `default_name`, as in `fetch_file`.

    It raises the errors that the fetch would. Offline it returns nothing: the fetch then finds
    everything in the cache, or fails before it has downloaded anything.
    """
    if Path(reference).expanduser().exists():
        return {}
    with _repository(reference, what) as (repository, revision, name):
        only = [name or default_name] if default_name else None
        try:
            files = snapshot_download(
                repository, revision=revision, allow_patterns=only, dry_run=True
            )
        except DryRunError as error:
            if isinstance(error.__cause__, RepositoryNotFoundError):
                raise error.__cause__ from None
            if _refusal(error):
                raise
            return {}
    if only and not files:
        raise PraxisError(f"{what} {reference}: that repository has no {only[0]}. Check the name.")
    return {file.filename: (file.file_size or 0) if file.will_download else 0 for file in files}


@contextmanager
def _repository(reference: str, what: str) -> Iterator[tuple[str, str | None, str | None]]:
    """Yields the id, revision and file in `reference`, and explains a failed download."""
    match = REPOSITORY_ID.fullmatch(reference)
    if match is None:
        raise PraxisError(
            f"{what} {reference} does not exist. Give its path, or a Hugging Face repository id "
            "(owner/name)."
        )
    if not sys.stderr.isatty():  # the client would write carriage returns into the log
        disable_progress_bars()
    try:
        yield match["id"], match["revision"], match["file"]
    except GatedRepoError as error:
        raise PraxisError(
            f"{what} {reference} is gated. Accept its terms at "
            f"https://huggingface.co/{match['id']}, log in to that account with `hf auth login`, "
            "and run this again."
        ) from error
    except Exception as error:  # the client raises its HTTP library's types too
        if refusal := _refusal(error):
            raise PraxisError(
                f"the Hugging Face Hub does not let your token read {what} {reference} "
                f"({refusal}). At https://huggingface.co/settings/tokens, allow the token to read "
                "gated repositories and this one, or log in with another (`hf auth login`)."
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise PraxisError(
            f"{what} {reference} is not on this machine, and downloading it from the Hugging Face "
            f"Hub failed ({reason}). Check the name and the network; a private repository needs "
            "`hf auth login`."
        ) from error


def _refusal(error: BaseException | None) -> str | None:
    """The server's reason for a 403, which the client reports as a failed connection."""
    while error is not None:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.FORBIDDEN:
            return error.response.headers.get("X-Error-Message", "403 Forbidden").rstrip(".")
        error = error.__cause__
    return None
