"""The names of `--lora-modules` and of `/v1/load_lora_adapter`, and their restoring at start."""

import asyncio
import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from vllm_lora import checks
from vllm_lora.config import LoraModule
from vllm_lora.entrypoints.server.names.versions import (
    DamagedError,
    UncopyableError,
    Version,
    Versions,
    same_content,
    source_of,
    unwritable,
)
from vllm_lora.entrypoints.server.state.copies import FilesChangedError, hash_of
from vllm_lora.entrypoints.server.state.records import Record, Records, file_name_of
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.lora.loader import naming_the_adapter
from vllm_lora.lora.request import LoRARequest
from vllm_lora.lora.sources import is_downloaded, local
from vllm_lora.request import Adapter
from vllm_lora.storage.remote import redacted

logger = logging.getLogger(__name__)

_MAX_LISTED = 100
_MAX_DOWNLOADS = 3  # For one load. A download can leave its cache before it has been copied.


class Stored:
    """The records that a start finds, sorted by what `--lora-modules` now says of their names."""

    def __init__(self, records: Records, modules: Sequence[LoraModule]) -> None:
        self.records, self.flags = records, dict(modules)
        found, self.faults = records.read()
        self.standing = {one.name: one for one in found if self._has_same_flag(one)}
        self.overruled = [one.name for one in found if one.name not in self.standing]
        # The others' files may be gone or broken, which must not stop the engine's start.
        self.preregistered = tuple(
            module
            for module in modules
            if module.name not in self.standing and file_name_of(module.name) not in self.faults
        )

    def _has_same_flag(self, record: Record) -> bool:
        then, now = record.flag_path, self.flags.get(record.name)
        if then is None or now is None:
            return then is now
        old, new = (Path(os.path.expanduser(path)) for path in (then, redacted(now)))
        # A relative entry is the same from any working directory. Its files are compared later.
        tail = tuple(part for part in new.parts if part != "..")
        return os.path.abspath(old) == os.path.abspath(new) or old.parts[-len(tail) :] == tail


class LoadedNames:
    """Names that keep their version until a call changes it. Each change is recorded first."""

    def __init__(self, versions: Versions, stored: Stored) -> None:
        self._versions, self._engine = versions, versions.engine
        self._records, self._flags, self._faults = stored.records, stored.flags, stored.faults
        self.by_name: dict[str, Version] = {}
        self._flag_hashes: dict[str, str | None] = {}  # Of each entry's files, as last seen.
        self._restored: set[str] = set()  # Those that no call has changed since the start.
        # An unreadable record may need any copy, so all that a start finds are held for it.
        self._held_for_faults = list(versions.copies.sizes) if stored.faults else []
        for copy in self._held_for_faults:
            versions.copies.hold(copy)

    async def start(self, stored: Stored, preregistered: Mapping[str, Adapter]) -> None:
        """Take over the engine's preregistered adapters, and restore the recorded names."""
        if self._engine.is_fixed and (stored.standing or stored.faults):
            raise ValueError(
                f"{str(self._records.folder)!r} records adapters that were loaded or unloaded at "
                "run time, and this device serves --lora-modules only. Give another folder with "
                "--state-dir, or pass --state-dir none."
            )
        for name, record in stored.standing.items():
            self._restored.add(name)
            self._flag_hashes[name] = record.flag_hash
            if record.copy:
                self.by_name[name] = self._versions.restored(record)
        for name in stored.overruled:
            await self._forget(name)
        await asyncio.gather(*(self._take_flag(*entry) for entry in preregistered.items()))
        for name in self._flags.keys() & stored.standing.keys():
            await self._compare_flag(name)
        flagged = {name: self.by_name[name] for name in self._flags if name in self.by_name}
        self.by_name = flagged | self.by_name
        self._log_restored()

    def find(self, name: str) -> Version | None:
        if self._is_damaged(name):
            raise DamagedError(name, "the server's record of it is damaged")
        return self.by_name.get(name)

    async def load(self, name: str, path: str, replaces: bool) -> None:
        """Give a name the version now at `path`. If that fails, the name keeps its meaning."""
        self._engine.refuse_if_fixed("Loading an adapter")
        await self._engine.check_health()
        self._require_free(name, replaces)
        lora_request = LoRARequest(name, 1, path, load_inplace=True)
        for attempt in range(1, _MAX_DOWNLOADS + 1):
            try:
                async with self._engine.try_out(lora_request) as adapter:
                    commit = partial(self._commit_load, name, path, adapter, replaces)
                    return await self._versions.change(name, commit)
            except FilesChangedError:
                if attempt == _MAX_DOWNLOADS or not is_downloaded(path):
                    with naming_the_adapter(name, path):
                        raise

    async def unload(self, name: str) -> bool:
        """Forget a name, and return whether it was known. Its requests still finish."""
        self._engine.refuse_if_fixed("Unloading an adapter")

        async def commit() -> bool:
            if name in self.by_name or self._is_damaged(name):
                try:
                    await self._switch(name, None)
                except OSError as error:
                    raise unwritable(name, error) from error
            elif name in self._restored:  # A start-up script may unload it at every start.
                self._restored.remove(name)
            else:
                return False
            return True

        return await self._versions.change(name, commit)

    async def _commit_load(self, name: str, path: str, adapter: Adapter, replaces: bool) -> None:
        self._require_free(name, replaces)  # Another load may have won.
        if not replaces and (old := self.by_name.get(name)):
            with suppress(DamagedError):
                with suppress(ValueError):
                    async with self._versions.lease(old) as lease:
                        if same_content(adapter, lease.adapter):
                            return
                raise _already_loaded(name)
        version = Version(name, redacted(path))
        try:
            try:
                await self._versions.copy(version, adapter)
            except UncopyableError as error:
                self._versions.do_without_copy(version, adapter, error)
            if path == self._flags.get(name):
                self._flag_hashes[name] = version.copy
            await self._switch(name, version)
        except OSError as error:
            raise unwritable(name, error) from error
        finally:
            if self.by_name.get(name) is not version:
                self._versions.drop(version)
                await self._versions.tidy()

    async def _switch(self, name: str, version: Version | None) -> None:
        """Record a name's new version, or that it has none, and then make it so."""
        record = version.record() if version and version.copy else None
        if flag := self._flags.get(name):
            record = record or Record(name, redacted(flag), int(time.time()), None)
            with suppress(ValueError, OSError):
                if not is_downloaded(flag):
                    hash_now = await self._versions.on_disk(lambda: hash_of(local.locate(flag)))
                    self._flag_hashes[name] = hash_now
            record = record._replace(
                flag_path=_anchored(flag), flag_hash=self._flag_hashes.get(name)
            )
        await self._versions.write(self._records, name, record)
        self._versions.drop(self.by_name.get(name))
        if version:
            self.by_name[name] = version
        else:
            self.by_name.pop(name, None)
        self._restored.discard(name)
        self._faults.pop(file_name_of(name), None)
        while self._held_for_faults and not self._faults:
            self._versions.copies.release(self._held_for_faults.pop())
        await self._versions.tidy()

    async def _take_flag(self, name: str, adapter: Adapter) -> None:
        self.by_name[name] = version = Version(name, _anchored(self._flags[name]))
        self._versions.assign(version, adapter)
        if self._engine.is_fixed:  # The device never lets go of it.
            return
        try:
            await self._versions.copy(version, adapter)
            self._flag_hashes[name] = version.copy
        except (OSError, ValueError) as error:
            self._versions.do_without_copy(version, adapter, error)
            with suppress(OSError, ValueError):
                self._flag_hashes[name] = await self._versions.on_disk(
                    hash_of, source_of(adapter).files
                )

    async def _compare_flag(self, name: str) -> None:
        """Let an entry overrule its name's record if its path now holds another good adapter."""
        async with AsyncExitStack() as held:
            try:
                reading = self._engine.try_out(LoRARequest(name, 1, self._flags[name]))
                adapter = await held.enter_async_context(reading)
                hash_now = await self._versions.on_disk(hash_of, source_of(adapter).files)
            except (ValueError, OSError) as error:
                message = "The record of %r stands, as its --lora-modules entry fails. %s"
                logger.warning(message, name, error)
                return
            if self._flag_hashes[name] not in (None, hash_now):  # None if it could not be read.
                await self._forget(name)
                await self._take_flag(name, adapter)

    async def _forget(self, name: str) -> None:
        await self._versions.write(self._records, name, None)
        self._versions.drop(self.by_name.pop(name, None))
        self._restored.discard(name)
        logger.info("The record of %r is dropped: its --lora-modules entry has changed.", name)

    def _log_restored(self) -> None:
        where = str(self._records.folder)
        if names := sorted(self._restored & self.by_name.keys()):
            listed = checks.listed(names, _MAX_LISTED)
            logger.info("Restored from %r, %d in all: %s.", where, len(names), listed)
        if names := sorted(self._restored - self.by_name.keys()):
            logger.info(
                "Still unloaded, as %r records: %s.", where, checks.listed(names, _MAX_LISTED)
            )
        for fault in self._faults.values():
            logger.error("A name is not served until it is loaded or unloaded again: %s", fault)

    def _is_damaged(self, name: str) -> bool:
        return bool(self._faults) and file_name_of(name) in self._faults

    def _require_free(self, name: str, replaces: bool) -> None:
        if name in self.by_name and name not in self._restored and not replaces:
            raise _already_loaded(name)


def _anchored(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else redacted(path)


def _already_loaded(name: str) -> VLLMValidationError:
    message = f"The adapter {name!r} is already loaded. Set load_inplace to replace it."
    return VLLMValidationError(message, parameter="lora_name")
