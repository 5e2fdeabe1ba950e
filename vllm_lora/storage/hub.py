"""A repository on the Hugging Face Hub, in which only "not found" means that a file is absent."""

import json
import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.file_download import repo_folder_name

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import SourceUnavailableError
from vllm_lora.storage.file_names import MORE_TEMPLATES, TEMPLATE_FILE
from vllm_lora.storage.text import read_json_object
from vllm_lora_kernels.cache_files import write_atomically

_LISTINGS = "vllm-lora-listings"  # In the repository's folder in the Hub's cache.
_LISTING_SECONDS = 10
_REFUSALS = 400, 401, 403, 404  # Asking again would not help.


class HubRepository:
    """A repository's files, fetched when asked for, all from the commit that supplied the first.

    The commit's listing is kept beside them in the cache, so a start that worked once needs no
    answer from the Hub. Methods raise `SourceUnavailableError` where they need one and get none,
    and `FileNotFoundError` if the Hub refuses the repository.
    """

    def __init__(self, name: str, revision: str | None, config: ModelConfig) -> None:
        self.name, self.revision = name, revision
        self.snapshot: Path | None = None  # The commit's folder in the cache, once it is known.
        self._cache_dir, self._token = config.download_dir, config.hf_token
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

    def holds(self, name: str) -> bool:
        """Whether the file exists. With a listing, it is not fetched."""
        listing = self.listing()
        return self.find(name) is not None if listing is None else name in listing

    def size_to_fetch(self, name: str) -> int | None:
        """The bytes that `find` would download, or None if the Hub names none."""
        if self._is_cached(name) or self._is_absent(name):
            return None
        url = huggingface_hub.hf_hub_url(self.name, name, revision=self.revision)
        try:
            return huggingface_hub.get_hf_file_metadata(url, token=self._token).size
        except Exception:  # The download meets the same fault, and reports it.
            return None

    def fetch_tokenizer(self, subfolder: str, names: Iterable[str]) -> bool:
        """Fetch those of `names` that exist, and all chat templates. Returns whether any did."""
        found = [self.find(posixpath.join(subfolder, n)) for n in names if n != TEMPLATE_FILE]
        template = posixpath.join(subfolder, TEMPLATE_FILE)
        if self.listing() is None and self.size_to_fetch(template):
            self.require_listing()  # Once cached, it is taken to have its named ones beside it.
        more = posixpath.join(subfolder, MORE_TEMPLATES)
        named = [path for path in self.listing() or () if posixpath.dirname(path) == more]
        found += [self.find(path) for path in (*named, template) if path.endswith(".jinja")]
        return any(found)

    def listing(self) -> frozenset[str] | None:
        """Every file's path, or None if neither the Hub nor the cache has them."""
        if self.revision not in self._listings:
            stored = self._stored_listing()
            is_final = stored is not None and self.snapshot is not None
            asked = None if is_final or constants.HF_HUB_OFFLINE else self._ask_for_listing()
            self._listings[self.revision] = stored if asked is None else asked
        return self._listings[self.revision]

    def require_listing(self) -> frozenset[str]:
        """The listing. It is empty under HF_HUB_OFFLINE, or from a mirror that serves none."""
        if (listing := self.listing()) is None and self._outage:
            raise _no_answer("the list of its files", self._outage)
        return listing or frozenset()

    def _is_cached(self, name: str) -> bool:
        return self.snapshot is not None and (self.snapshot / name).is_file()

    def _is_absent(self, name: str) -> bool:
        """Some mirrors answer 403 for a file that does not exist, so the listing has a say."""
        where = self.name, name, self._cache_dir, self.revision
        if not isinstance(huggingface_hub.try_to_load_from_cache(*where), str | None):
            return True  # The cache remembers a 404.
        listing = self.listing()
        return bool(constants.HF_HUB_OFFLINE) if listing is None else name not in listing

    def _ask_for_listing(self) -> frozenset[str] | None:
        try:
            siblings = huggingface_hub.model_info(
                self.name, revision=self.revision, token=self._token, timeout=_LISTING_SECONDS
            ).siblings
        except Exception as error:
            self._outage = None if _is_refusal(error) else _in_one_line(error)
            return None
        if not siblings:
            return None
        names = sorted(file.rfilename for file in siblings)
        with suppress(OSError):  # The cache may be read-only.
            write_atomically(self._listing_path(), json.dumps({"files": names}).encode())
        return frozenset(names)

    def _stored_listing(self) -> frozenset[str] | None:
        try:
            return frozenset(read_json_object(self._listing_path())["files"])
        except (ValueError, KeyError, TypeError):
            return None

    def _listing_path(self) -> Path:
        cache = os.path.expanduser(self._cache_dir or constants.HF_HUB_CACHE)
        folder = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(cache, folder, _LISTINGS, f"{quote(self.revision or 'main', safe='')}.json")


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
