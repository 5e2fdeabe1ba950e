"""Copy files from `s3://` or another fsspec store to this node: once, and whole or not at all."""

import hashlib
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vllm_lora.exceptions import SourceUnavailableError, VLLMValidationError
from vllm_lora.storage.file_names import MORE_TEMPLATES, WEIGHTS_FILES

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


class Listing(NamedTuple):
    """What is directly in a folder, by name."""

    files: dict[str, RemoteFile]
    folders: list[str]


def is_remote(path: str) -> bool:
    return bool(_SCHEME.match(path))


def redacted(text: str) -> str:
    """For a message: without the password of any address in it."""
    return _PASSWORD.sub(r"\1***@", text)


class RemoteStore:
    """The file system of an address, in which `root` is its path. Faults are `ValueError`."""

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

    def list(self, folder: str) -> Listing:
        """As it is now. Empty if there is no such folder."""
        found = Listing({}, [])
        with self._explaining("listing it"):
            self._fs.invalidate_cache(folder)
            try:
                entries = self._fs.ls(folder, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return found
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
                    found.folders.append(name)
                else:
                    found.files[name] = RemoteFile(path, int(entry["size"]), _version(entry))
        return found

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


Choice = Mapping[str, RemoteFile]  # By the relative path that each copy is to have.


def download_folder(
    url: str,
    download_dir: str | None,
    choose: Callable[[RemoteStore], Choice],
    check: Callable[[Path], object] = lambda _: None,
) -> Path:
    """A local folder with the files that `choose` picks, as they are now. They are fetched in its
    order, and `check` sees each on arrival, so it can refuse before the next."""
    from filelock import FileLock

    store = RemoteStore(url)
    files = choose(store)
    for name in files:
        if not all(map(_PLAIN_NAME.fullmatch, name.split("/"))):
            raise ValueError(f"{name!r} is not a plain file name. Rename it")
    home = _cache_root(download_dir) / _digest(url.rstrip("/"))
    is_versioned = all(file.version for file in files.values())
    copy = home / (_digest(repr(sorted(files.items()))) if is_versioned else uuid.uuid4().hex)
    if _is_whole(copy, files):
        return copy
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"):
        if not _is_whole(copy, files):  # Else the lock's last holder fetched it.
            with _published_as(copy) as draft:
                for name, file in files.items():
                    (draft / name).parent.mkdir(exist_ok=True)
                    store.get(file, draft / name)
                    check(draft / name)
                if choose(store) != files:
                    raise ValueError(
                        "its files changed while they were downloaded. Try again once it is saved"
                    )
    return copy


def download_model(url: str, download_dir: str | None) -> Path:
    """A local folder with a base model's config, tokenizer and safetensors weights."""
    try:
        return download_folder(url, download_dir, _model_files)
    except (ValueError, OSError) as error:
        message = f"Cannot load model {redacted(url)!r}: {error}."
        raise VLLMValidationError(message, parameter="model") from error


def _model_files(store: RemoteStore) -> Choice:
    top = store.list(store.root)
    if "config.json" not in top.files:
        raise ValueError("config.json was not found. Give the folder that save_pretrained wrote")
    files = {
        name: file
        for name, file in top.files.items()
        # An adapter comes along, so that the copy is refused as the original would be.
        if name in WEIGHTS_FILES or (_PLAIN_NAME.fullmatch(name) and name.endswith(_MODEL_SUFFIXES))
    }
    return files | named_templates(store, store.root, top)


def named_templates(store: RemoteStore, folder: str, listing: Listing) -> dict[str, RemoteFile]:
    """The only files of a tokenizer that transformers saves in a subfolder."""
    if MORE_TEMPLATES not in listing.folders:
        return {}
    held = store.list(posixpath.join(folder, MORE_TEMPLATES)).files
    return {f"{MORE_TEMPLATES}/{name}": held[name] for name in held if name.endswith(".jinja")}


def _cache_root(download_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm-lora")
    return Path(os.path.expanduser(download_dir or default)).absolute() / "remote"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _version(entry: Mapping[str, Any]) -> str:
    fields = sorted((key.lower(), str(value)) for key, value in entry.items() if value)
    return " ".join(
        f"{key}={value}"
        for key, value in fields
        if _VERSION_FIELD.search(key) and not _CHANGED_BY_READING.search(key)
    )


def _is_whole(copy: Path, files: Choice) -> bool:
    """A cleaner of old files may have taken some since they were published."""
    try:
        return all((copy / name).stat().st_size == file.size for name, file in files.items())
    except FileNotFoundError:
        return False


@contextmanager
def _published_as(copy: Path) -> Iterator[Path]:
    """An empty folder, which takes that name if all goes well. Hold the lock."""
    draft = copy.with_name(".partial")
    shutil.rmtree(draft, ignore_errors=True)  # What a killed process left.
    draft.mkdir()
    try:
        yield draft
        for path in *draft.rglob("*"), draft:  # Or a power cut could keep the name, not the data.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        shutil.rmtree(copy, ignore_errors=True)
        draft.rename(copy)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
