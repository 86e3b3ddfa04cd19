"""Downloads from the Hugging Face hub, with each way of failing put into one line.

The branch is resolved to a commit once and every file is fetched at that commit, so an upload between two downloads
can't pair one revision's config with another's weights. The module is slow to import, so it is imported only
when the cache will not do.
"""

import errno
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status, http_stream_backoff

from specrace.checkpoints.hub_cache import cache_folder, did_you_mean, snapshot_path
from specrace.checkpoints.layout import Folder, has_gguf_suffix, small_files
from specrace.errors import SpecraceError, first_line

_NO_ROOM_WARNING = "Not enough free disk space"


class Snapshot(Folder):
    """One revision of a hub model. `files` lists all its files, and `path` holds those that have been downloaded."""

    @classmethod
    def current(cls, repo_id: str) -> "Snapshot":
        try:
            with _plain_errors(repo_id):
                info = HfApi().model_info(repo_id, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except SpecraceError as error:
            raise SpecraceError(f"{error}{did_you_mean(repo_id)}") from None
        if info.sha is None:
            raise SpecraceError(f"the hub gave no revision for {repo_id}; check the name and HF_ENDPOINT")
        return cls(repo_id, snapshot_path(repo_id, info.sha), {sibling.rfilename for sibling in info.siblings or ()})

    @property
    def commit(self) -> str:
        return self.path.name

    def on_hub(self, files: Iterable[str]) -> list[str]:
        return self.absent(files)

    def download(self, files: Iterable[str]) -> None:
        absent = self.absent(files)
        with _plain_errors(self.name):
            for file in absent:
                hf_hub_download(self.name, file, revision=self.commit, cache_dir=cache_folder())
        if any(map(has_gguf_suffix, absent)):  # Later runs look for a draft head beside the model.
            self.store_listing()

    def download_small_files(self) -> None:
        """Fetch all but the weights, and make this the revision that later runs open."""
        self.download(sorted(small_files(self.files)))
        self.store_listing()
        with _plain_errors(self.name):  # refs/main is updated last, so that a broken run leaves it as it was.
            HfApi().resolve_revision(self.name, cache_dir=cache_folder())

    def store_listing(self) -> None:
        """Have the library store the names of the revision's files, so that later runs need not ask for them."""
        with suppress(SpecraceError), _plain_errors(self.name), disable_progress_bars():
            snapshot_download(self.name, revision=self.commit, cache_dir=cache_folder(), ignore_patterns="*")

    def size(self, file: str) -> int:
        if not self.absent([file]):
            return super().size(file)
        with _plain_errors(self.name):
            return get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.commit)).size or 0

    def read(self, file: str, start: int, stop: int) -> bytes:
        """A part of a file that is still on the hub is read from there, and nothing is stored."""
        if not self.absent([file]):
            return super().read(file, start, stop)
        url, data = hf_hub_url(self.name, file, revision=self.commit), bytearray()
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with (
            _plain_errors(self.name),
            http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response,
        ):
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # A mirror may ignore the range, and send it all.
            for chunk in response.iter_bytes():
                data += chunk[max(0, start - position) : stop - position]
                if (position := position + len(chunk)) >= stop:
                    break
        return bytes(data)


@contextmanager
def _plain_errors(repo_id: str) -> Iterator[None]:
    """Hold back the library's remarks on retries, but not its progress bars, and reword what it raises."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level >= logging.WARNING:  # HF_HUB_VERBOSITY=info or debug asks for them.
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            # Left as a warning, it would be followed by a download that fills the disk.
            warnings.filterwarnings("error", _NO_ROOM_WARNING)
            yield
    except SpecraceError:
        raise
    except Exception as error:  # The HTTP client and the Xet client raise types of their own, which vary by version.
        raise SpecraceError(_explain(repo_id, error)) from None
    finally:
        logger.setLevel(level)


def _explain(repo_id: str, error: BaseException) -> str:
    """Return the message for an error. The library reports most as "not in the cache", with the cause underneath."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    detail = first_line(error)
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_http_error(repo_id, error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id} is not a folder or fully cached, and offline mode is on; unset HF_HUB_OFFLINE to download it"
    # The text decides, since the Xet client passes on the system's message without its number.
    if any(sign in str(error) for sign in (_NO_ROOM_WARNING, os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))):
        return f"the disk is too full for {repo_id}; free space in {cache_folder()} or set HF_HOME to a larger disk"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return f"cannot store {repo_id} in {cache_folder()} ({detail}); set HF_HOME to a folder that you can write to"
    return (
        f"{repo_id} is not a folder or fully cached, and downloading it failed ({detail}); "
        "check your connection and try again"
    )


def _explain_http_error(repo_id: str, error: errors.HfHubHTTPError) -> str:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return f"{repo_id} is gated; accept its licence at {constants.ENDPOINT}/{repo_id}, then run `hf auth login`"
    if isinstance(error, errors.EntryNotFoundError | errors.RevisionNotFoundError):
        return f"the hub no longer has {error.response.url}; try again, or use another copy of {repo_id}"
    # The hub answers alike for a private model and a missing one.
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        remedy = "`hf auth login` if the model is private"
        if "/" not in repo_id:  # A private model's id always has an owner.
            remedy = f"`ollama pull {repo_id}` if it is one of Ollama's"
        return f"{repo_id} is neither a folder nor a public model on the hub; check the name, or run {remedy}"
    if status in (401, 403):
        return (
            f"the hub refused access to {repo_id} (HTTP {status}); "
            "check the name, accept the model's licence if it has one, and run `hf auth login`"
        )
    return f"the hub could not serve {repo_id} (HTTP {status}); try again later"
