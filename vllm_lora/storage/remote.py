"""Copy files from `s3://` or another fsspec store to this node: once, and whole or not at all."""

import posixpath
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vllm_lora.exceptions import SourceUnavailableError, VLLMValidationError
from vllm_lora.storage.atomic import atomic_folder, has_files
from vllm_lora.storage.download_cache import cache_root, short_digest
from vllm_lora.storage.file_names import MODEL_CONFIG_FILE, WEIGHTS_FILES
from vllm_lora.storage.tree import FileTree, Listing

_SCHEME = re.compile(r"([a-z][a-z0-9+._-]*)(::[a-z0-9+._:-]+)?://", re.ASCII | re.IGNORECASE)
_PASSWORD = re.compile(r"(://[^/:]*:).*@")
_PLAIN_NAME = re.compile(r"(?!\.+\Z)[\w.-]+")
# Each store has its own names for the fields that change when a file is replaced.
_VERSION_FIELD = re.compile("etag|md5|hash|sha|generation|time|modif|updated|created|version")
_CHANGED_BY_READING = re.compile("access|atime|^time$")  # SFTP's "time" is the access time.
_MODEL_SUFFIXES = ".json", ".safetensors", ".model", ".txt", ".jinja"


class RemoteFile(NamedTuple):
    path: str
    size: int
    version: str  # Empty if the store tells nothing by which a replaced file would show.


def is_remote(path: str) -> bool:
    return bool(_SCHEME.match(path))


def redacted(text: str) -> str:
    """The text with the password of any address in it hidden."""
    return _PASSWORD.sub(r"\1***@", text)


class RemoteStore(FileTree):
    """The fsspec file system of an address, in which `root` is its path.

    Each folder is listed once. Every fault is a `ValueError`.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        self._scheme = url.partition("://")[0].lower()
        if "::" in url:
            raise ValueError("chained addresses (::) are not read. Give the store's own address")
        if self._scheme in ("http", "https"):
            raise ValueError(
                "a web address has no listing to trust. Give a Hugging Face Hub id, or an address "
                "in a store, such as s3://bucket/folder"
            )
        if urlsplit(url).password is not None:
            raise ValueError(
                "an address is logged and shown to clients, so it must hold no password. Put that "
                "in the environment or in fsspec's configuration"
            )
        with self._explaining("opening the store"):
            self._fs, root = fsspec.core.url_to_fs(url)
        self.root: str = root.rstrip("/") or root
        self.files: dict[str, RemoteFile] = {}  # Those listed so far, by path.
        self._listings: dict[str, Listing] = {}

    def ls(self, folder: str) -> Listing:
        parent, name = posixpath.split(folder)
        if folder not in self._listings:
            is_absent = parent in self._listings and name not in self._listings[parent].folders
            self._listings[folder] = Listing() if is_absent else self._ask_for_listing(folder)
        return self._listings[folder]

    def _ask_for_listing(self, folder: str) -> Listing:
        files, folders = set(), set()
        with self._explaining("listing it"):
            self._fs.invalidate_cache(folder)
            try:
                entries = self._fs.ls(folder, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                entries = []
            for entry in entries:
                parent, name = posixpath.split(entry["name"].rstrip("/"))
                # A key is any text, and a store may list the folder itself.
                if parent.strip("/") != folder.strip("/") or name in ("", ".", ".."):
                    continue
                path = posixpath.join(folder, name)
                if entry["type"] not in ("file", "directory"):  # A link stands for its target.
                    with suppress(FileNotFoundError):
                        entry = self._fs.info(path)
                if entry["type"] == "directory":
                    folders.add(name)
                else:
                    files.add(name)
                    self.files[path] = RemoteFile(path, int(entry["size"]), _version(entry))
        return Listing(files, folders)

    def get(self, file: RemoteFile, target: Path) -> None:
        name = posixpath.basename(file.path)
        with self._explaining(f"the download of {name}"):
            self._fs.get_file(file.path, str(target))  # `get` would take the key for a pattern.
        if (size := target.stat().st_size) != file.size:
            raise ValueError(f"{name} arrived with {size} bytes instead of {file.size}. Try again")

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            advice = f"Install fsspec's package for it ({error})"
            if self._scheme in ("s3", "s3a"):
                advice = "Run pip install 'vllm-lora[s3]'"
            raise ValueError(f"nothing installed reads {self._scheme}://. {advice}") from error
        except Exception as error:  # Each store's library has its own.
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            is_lasting = isinstance(error, ValueError | PermissionError | FileNotFoundError)
            raise (ValueError if is_lasting else SourceUnavailableError)(
                f"{action} failed ({cause}). Check the address, the credentials and the network"
            ) from error


class Download:
    """The current version of the files that `choose` picks at an address.

    `choose` maps the name of each copy to its path in the store. They are fetched in that order,
    and `check` sees each on arrival, so it can refuse before the next.
    """

    def __init__(
        self,
        url: str,
        choose: Callable[[RemoteStore], Mapping[str, str]],
        check: Callable[[Path], object] = lambda _: None,
    ) -> None:
        self._url, self._choose, self._check = url, choose, check
        self._store = RemoteStore(url)
        self._files = files = self._chosen(self._store)
        for name in files:
            if not all(map(_PLAIN_NAME.fullmatch, name.split("/"))):
                raise ValueError(f"{name!r} is not a plain file name. Rename it")
        self.sizes = {name: file.size for name, file in files.items()}
        # <address>/<its files' versions>, as digests. None if the store tells no versions.
        self.version: str | None = None
        if all(file.version for file in files.values()):
            parts = url.rstrip("/"), repr(sorted(files.items()))
            self.version = "/".join(map(short_digest, parts))

    def write_to(self, folder: Path) -> None:
        for name, file in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            self._store.get(file, folder / name)
            self._check(folder / name)
        if self._chosen(RemoteStore(self._url)) != self._files:
            raise ValueError(
                "its files changed while they were downloaded. Try again once it is saved"
            )

    def _chosen(self, store: RemoteStore) -> dict[str, RemoteFile]:
        return {name: store.files[path] for name, path in self._choose(store).items()}


def download_model(url: str, download_dir: str | None) -> Path:
    """A local folder with a base model's config, tokenizer and safetensors weights."""
    try:
        return _copy_model(url, cache_root(download_dir))
    except (ValueError, OSError) as error:
        is_outage = isinstance(error, SourceUnavailableError)
        raise (SourceUnavailableError if is_outage else VLLMValidationError)(
            f"Cannot load model {redacted(url)!r}: {error}.", parameter="model"
        ) from error


def _copy_model(url: str, root: Path) -> Path:
    from filelock import FileLock

    download = Download(url, _model_files)
    copy = root / (download.version or f"{short_digest(url.rstrip('/'))}/{uuid.uuid4().hex}")
    is_whole = partial(has_files, copy, download.sizes)
    if not is_whole():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.parent / ".lock"):
            if not is_whole():  # The lock's last holder may have fetched it.
                with atomic_folder(copy, draft := copy.parent / ".partial", is_whole):
                    download.write_to(draft)
    return copy


def _model_files(store: RemoteStore) -> dict[str, str]:
    held = sorted(store.ls(store.root).files)
    if MODEL_CONFIG_FILE not in held:
        raise ValueError("config.json was not found. Give the folder that save_pretrained wrote")
    names = [
        name
        for name in held
        # An adapter comes along, so that the copy is refused as the original would be.
        if name in WEIGHTS_FILES or (_PLAIN_NAME.fullmatch(name) and name.endswith(_MODEL_SUFFIXES))
    ] + store.named_templates(store.root)
    return {name: posixpath.join(store.root, name) for name in names}


def _version(entry: Mapping[str, Any]) -> str:
    fields = sorted((key.lower(), str(value)) for key, value in entry.items() if value)
    return " ".join(
        f"{key}={value}"
        for key, value in fields
        if _VERSION_FIELD.search(key) and not _CHANGED_BY_READING.search(key)
    )
