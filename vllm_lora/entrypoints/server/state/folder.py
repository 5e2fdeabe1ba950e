"""The state folder: its place, its format's version and its lock."""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.entrypoints.server.state.copies import Copies
from vllm_lora.entrypoints.server.state.records import Records
from vllm_lora.storage.atomic import DRAFT_SUFFIX, replace_durably, sync
from vllm_lora.storage.text import read_json_object

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HEADER, _LOCK = "state.json", "lock"
# What a new volume holds, or a start that was killed before it wrote the header.
_AS_GOOD_AS_EMPTY = {"lost+found", _LOCK, _HEADER + DRAFT_SUFFIX}
_TEMPORARY_PREFIX = "vllm-lora-copies-"
_ADVICE = "Give another folder with --state-dir, or pass --state-dir none to record nothing."


class StateFolder:
    """One server's records and copies, locked until `close`. With no folder, it has no room."""

    def __init__(
        self, folder: Path | None, model: str, max_bytes: int | None, is_temporary: bool = False
    ) -> None:
        """Raises `ValueError` for a folder of another format, and `OSError` if it is unusable."""
        self.folder, self._is_temporary, self._lock = folder, is_temporary, None
        self.names = self.folders = Records(None)
        if folder is None:
            self.copies = Copies(Path(os.devnull), 0, is_durable=False)
            return
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _read_header(folder)  # Not even a lock is left in a folder that is not ours.
        self._lock = _locked(folder)
        try:
            _prepare(folder, model)
            self.copies = Copies(folder / "adapters", max_bytes, is_durable=not is_temporary)
        except BaseException:
            self.close()
            raise
        if not is_temporary:
            self.names, self.folders = Records(folder / "names"), Records(folder / "folders")

    def close(self) -> None:
        if self.folder and self._is_temporary:
            shutil.rmtree(self.folder, ignore_errors=True)
        if self._lock:
            self._lock.release()


def open_state(settings: ServerArgs, model: str, is_updating: bool) -> StateFolder:
    """The state folder that the flags ask for, or a temporary one if nothing is to be recorded."""
    given, max_bytes = settings.state_dir, settings.max_state_bytes
    if os.path.isdir(os.path.expanduser(model)):
        model = os.path.abspath(os.path.expanduser(model))
    if given != "none" and (given or settings.port or settings.uds):
        place = os.path.expanduser(given) if given else default_place(model, settings)
        try:
            return StateFolder(Path(place).absolute(), model, max_bytes)
        except OSError as error:
            cause = "another server has its lock" if isinstance(error, Timeout) else error
            problem = f"The state folder {str(place)!r} cannot be used: {cause}."
            if given or is_updating:
                raise ValueError(f"{problem} {_ADVICE}") from None
            logger.warning("%s No names are restored or recorded. %s", problem, _ADVICE)
    try:
        _remove_abandoned()
        folder = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX))
        return StateFolder(folder, model, max_bytes, is_temporary=True)
    except OSError as error:
        logger.warning("Adapters cannot be copied: %s. Give a folder with --state-dir.", error)
        return StateFolder(None, model, 0)


def default_place(model: str, settings: ServerArgs) -> Path:
    home = os.environ.get("XDG_STATE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.local/state")
    readable = re.sub(r"[^\w.-]", "_", os.path.basename(model), flags=re.ASCII)[:64].lstrip(".")
    address = f"uds-{_short_hash(os.path.abspath(settings.uds))}" if settings.uds else settings.port
    return Path(home, "vllm-lora", f"{readable}-{_short_hash(model)}", str(address))


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _locked(folder: Path) -> FileLock:
    lock = FileLock(folder / _LOCK, timeout=0, mode=0o600, thread_local=False)
    lock.acquire()
    return lock


def _read_header(folder: Path) -> dict[str, object] | None:
    """The header, or None if the folder is empty."""
    names, header = set(os.listdir(folder)), None
    if names <= _AS_GOOD_AS_EMPTY:
        return None
    try:
        header = read_json_object(folder / _HEADER) if _HEADER in names else {}
    except ValueError as error:
        raise ValueError(f"{str(error).rstrip('.')}. {_ADVICE}") from None
    version = header.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"The state folder {str(folder)!r} has format version {version}, and this release "
            f"reads version {FORMAT_VERSION}. Upgrade vllm-lora. {_ADVICE}"
        )
    if version != FORMAT_VERSION or "model" not in header:
        raise ValueError(f"{str(folder)!r} is neither empty nor a state folder. {_ADVICE}")
    return header


def _prepare(folder: Path, model: str) -> None:
    if (header := _read_header(folder)) is None:
        with suppress(OSError):  # A volume's top folder may have another owner.
            folder.chmod(0o700)
        header = {"version": FORMAT_VERSION, "model": model}
        replace_durably(folder / _HEADER, json.dumps(header).encode() + b"\n")
        for parent in folder.parents[:3]:  # The default place makes this many.
            with suppress(OSError):
                sync(parent)
    elif header["model"] != model:
        message = "The state in %r was written for the model %r, and this one is %r."
        logger.warning(message, str(folder), header["model"], model)
    for name in "adapters", "folders", "names":
        (folder / name).mkdir(mode=0o700, exist_ok=True)
    sync(folder)


def _remove_abandoned() -> None:
    """Remove the temporary folders of this user's servers that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            is_own = not folder.is_symlink() and folder.stat().st_uid == os.getuid()
            if is_own and (folder / _HEADER).exists():  # Before that, it may not be locked yet.
                lock = _locked(folder)
                shutil.rmtree(folder, ignore_errors=True)
                lock.release()
