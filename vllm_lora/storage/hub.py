"""A repository on the Hugging Face Hub, in which only "not found" means that a file is absent."""

import glob
import json
import os
import posixpath
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import SourceUnavailableError
from vllm_lora.storage.file_names import TEMPLATE_FILE
from vllm_lora.storage.text import read_json_object, read_text
from vllm_lora.storage.tree import FileTree, Listing
from vllm_lora_kernels.cache_files import write_atomically

_LISTINGS = "vllm-lora-listings"  # In the repository's folder in the Hub's cache.
_LISTING_SECONDS = 10
_MAX_TIMEOUT_SECONDS = 24 * 3600
_REFUSALS = 400, 401, 403, 404  # Asking again would not help.


class _NoProgressBar(tqdm):
    """Keeps "Fetching N files" out of a server's log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


class HubRepository(FileTree):
    """A repository's files, fetched when asked for, all from the commit that supplied the first.

    The commit's listing is kept beside them in the cache, so a start that worked once needs no
    answer from the Hub. Methods raise `SourceUnavailableError` where they need one and get none,
    and `FileNotFoundError` if the Hub refuses the repository.
    """

    def __init__(self, name: str, revision: str | None, config: ModelConfig) -> None:
        # A setting of decades, meant as no limit, overflows the HTTP library's poll.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        self.name, self.revision = name, revision
        self.snapshot: Path | None = None  # The commit's folder in the cache, once it is known.
        self._cache_dir = os.path.expanduser(config.download_dir or constants.HF_HUB_CACHE)
        self._home = Path(self._cache_dir, f"models--{name.replace('/', '--')}")
        self._token = config.hf_token
        self._listings: dict[str | None, frozenset[str] | None] = {}  # By revision.
        self._outage: str | None = None  # Why there is no listing, if there may be one later.

    def find(self, name: str) -> Path | None:
        """The file in the cache, or None if it is known not to exist."""
        if self.snapshot is not None:  # The commit is known, so the cache is current.
            if self._is_cached(name):
                return self.snapshot / name
            if self._is_absent(name):
                return None
        try:
            path = huggingface_hub.hf_hub_download(
                self.name,
                name,
                revision=self.revision,
                cache_dir=self._cache_dir,
                token=self._token,
                local_files_only=constants.HF_HUB_OFFLINE,
            )
        except LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            # A mirror's 404 may lack the header by which the client knows it.
            is_plain_404 = self.snapshot and _status(cause) == 404 and self.listing() is None
            if is_plain_404 or self._is_absent(name):
                return None
            raise _explained(name, cause) from error
        except EntryNotFoundError:
            return None
        except Exception as error:  # The HTTP library's own vary with the release.
            raise _explained(name, error) from error
        self.snapshot = Path(path).parents[len(PurePosixPath(name).parts) - 1]
        self.revision = self.snapshot.name
        return Path(path)

    def fetch(self, names: Collection[str]) -> None:
        """Download those of the files that exist and are not cached, several at a time."""
        wanted = {n for n in names if n in (self.listing() or ()) and not self._is_cached(n)}
        if len(wanted) > 1 and self.snapshot and not constants.HF_HUB_OFFLINE:
            try:
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=list(map(glob.escape, wanted)),
                    cache_dir=self._cache_dir,
                    token=self._token,
                    tqdm_class=_NoProgressBar,
                )
            except Exception as error:
                if not _is_refusal(cause := error.__cause__ or error):
                    missing = sorted(name for name in wanted if not self._is_cached(name))
                    raise _no_answer(", ".join(missing), _in_one_line(cause)) from error
        for name in names:  # In an outage, `snapshot_download` may return with files missing.
            self.find(name)

    def ls(self, folder: str) -> Listing:
        if (paths := self.listing()) is None and self._outage:
            raise _no_answer("the list of its files", self._outage)
        prefix = posixpath.join(folder, "")
        inside = [path.removeprefix(prefix) for path in paths or () if path.startswith(prefix)]
        folders = {path.partition("/")[0] for path in inside if "/" in path}
        return Listing({path for path in inside if "/" not in path}, folders)

    def holds(self, path: str) -> bool:
        if (listing := self.listing()) is None:  # Some mirrors serve none.
            return bool(self.size_to_fetch(path) or self.find(path))
        return path in listing

    def named_templates(self, folder: str) -> list[str]:
        template = posixpath.join(folder, TEMPLATE_FILE)
        if self.listing() is None and not self.size_to_fetch(template):
            return []  # Once it is cached, its named ones are taken to be beside it.
        return super().named_templates(folder)

    def size_to_fetch(self, name: str) -> int:
        """The bytes that `find` would download, or 0 if the Hub does not say."""
        if self._is_cached(name) or self._is_absent(name):
            return 0
        url = huggingface_hub.hf_hub_url(self.name, name, revision=self.revision)
        timeout = constants.HF_HUB_ETAG_TIMEOUT  # The default was bound before it was capped.
        try:
            metadata = huggingface_hub.get_hf_file_metadata(url, token=self._token, timeout=timeout)
            return metadata.size or 0
        except Exception:  # The download meets the same fault, and reports it.
            return 0

    def listing(self) -> frozenset[str] | None:
        """Every file's path, or None if neither the Hub nor the cache has them."""
        if self.revision not in self._listings:
            listing = self._cached_listing()
            if not (constants.HF_HUB_OFFLINE or (listing and self.snapshot)):
                listing = self._ask_for_listing() or listing
            self._listings[self.revision] = listing
        return self._listings[self.revision]

    def _is_cached(self, name: str) -> bool:
        return self.snapshot is not None and (self.snapshot / name).is_file()

    def _is_absent(self, name: str) -> bool:
        """Whether the cache noted a 404, or the listing lacks the file: some mirrors say 403."""
        where = self.name, name, self._cache_dir, self.revision
        if not isinstance(huggingface_hub.try_to_load_from_cache(*where), str | None):
            return True
        return (listing := self.listing()) is not None and name not in listing

    def _ask_for_listing(self) -> frozenset[str]:
        try:
            info = huggingface_hub.model_info(
                self.name, revision=self.revision, token=self._token, timeout=_LISTING_SECONDS
            )
        except Exception as error:
            self._outage = None if _is_refusal(error) else _in_one_line(error)
            return frozenset()
        names = sorted(file.rfilename for file in info.siblings or ())
        if names and (commit := self.revision if self.snapshot else info.sha):
            with suppress(OSError):  # The cache may be read-only.
                write_atomically(self._listing_path(commit), json.dumps({"files": names}).encode())
        return frozenset(names)

    def _cached_listing(self) -> frozenset[str] | None:
        """The listing of the commit that the cache last saw. Offline, its snapshot will do."""
        commit = self.revision or "main"
        with suppress(ValueError):
            commit = read_text(self._home / "refs" / commit).strip()
        with suppress(ValueError, KeyError, TypeError):
            return frozenset(read_json_object(self._listing_path(commit))["files"])
        if not constants.HF_HUB_OFFLINE:
            return None
        root = self._home / "snapshots" / commit
        return frozenset(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())

    def _listing_path(self, commit: str) -> Path:
        return self._home / _LISTINGS / f"{posixpath.basename(commit)}.json"


def _explained(name: str, error: BaseException) -> Exception:
    if constants.HF_HUB_OFFLINE:
        return FileNotFoundError(f"{name} is not in the Hub's cache, and HF_HUB_OFFLINE is set")
    if _is_refusal(error):
        return FileNotFoundError(
            f"it was not found here, and the Hugging Face Hub did not supply {name}. Check the "
            "path, or the id and revision; a private or gated repository needs hf_token. The Hub "
            f"said: {_in_one_line(error)}"
        )
    return _no_answer(name, _in_one_line(error))


def _no_answer(wanted: str, cause: str) -> SourceUnavailableError:
    return SourceUnavailableError(
        f"it is no folder here, the cache knows nothing of {wanted}, and the Hugging Face Hub gave "
        f"no answer ({cause}). Check the path or try again; HF_HUB_OFFLINE=1 uses the cache "
        "as it is"
    )


def _is_refusal(error: BaseException) -> bool:
    return _status(error) in _REFUSALS or isinstance(error, HFValidationError)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _in_one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
