"""The names of `--lora-dir`: each means the last version of its folder that was still and good."""

import asyncio
import dataclasses
import logging
import math
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_lora.engine.lora_manager import Lease
from vllm_lora.engine.thread_pools import SharedWork
from vllm_lora.entrypoints.server.names.lora_dir import Activity, Look, LoraDir, activity_of
from vllm_lora.entrypoints.server.names.versions import (
    DamagedError,
    Version,
    Versions,
    located_at,
)
from vllm_lora.entrypoints.server.protocol.errors import HttpError
from vllm_lora.entrypoints.server.state.copies import FilesChangedError, hash_of
from vllm_lora.entrypoints.server.state.records import Record, Records
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.lora.loader import naming_the_adapter
from vllm_lora.lora.peft_format.files import AdapterFiles
from vllm_lora.lora.peft_format.holes import require_no_holes
from vllm_lora.lora.request import LocatedRequest

logger = logging.getLogger(__name__)

STILL_SECONDS = 2.0
_PATIENCE_SECONDS = 1.0  # Beyond that, for a request that has no version to fall back on.
_STALLED_SECONDS = 60.0  # An unfinished upload that is still for longer counts as abandoned.
_POLL_SECONDS = 0.05
_RETRY_SECONDS = 60.0  # A version may have failed for want of memory, or on a bad day for its disk.
_GONE_SECONDS = 10.0  # A folder may be deleted only to be filled again.


@dataclass
class _Folder:
    """What is known of one name's folder."""

    good: Version | None = None
    good_look: Look | None = None  # None for a restored version.
    bad_look: Look | None = None
    fault: tuple[type[VLLMValidationError], str] = VLLMValidationError, ""  # Of `bad_look`.
    failed_at: float = -math.inf
    marks: object = None  # Of the last writes that were seen,
    marked_at: float = math.inf  # and when they first were.
    gone_at: float = math.inf


class FolderNames:
    """Serves the subfolders of `--lora-dir`. Use it on the event loop only."""

    def __init__(self, root: str | None, versions: Versions, records: Records) -> None:
        """With no `root`, it only holds an earlier start's copies until their room is needed."""
        self._dir, self._records = LoraDir(root or os.devnull, versions.copies.folder), records
        self._versions, self._engine = versions, versions.engine
        self._known: OrderedDict[str, _Folder] = OrderedDict()  # Least recently used first.
        self._scans = SharedWork(1, "lora-dir")  # One of thousands of folders takes seconds.
        versions.make_room = self._make_room
        for record in _keep_records(records, root, self._dir.is_mounted()):
            good = dataclasses.replace(versions.restored(record), keeps_tokenizer=False)
            self._known[record.name] = _Folder(good)
        if root and self._known:
            logger.info("Restored the last good versions of %d folders.", len(self._known))

    @property
    def num_known(self) -> int:
        return len(self._known)

    @asynccontextmanager
    async def lease(self, name: str) -> AsyncIterator[Lease | None]:
        """Lease the version that a name means now, or give None if it has no folder."""
        deadline = time.monotonic() + STILL_SECONDS + _PATIENCE_SECONDS
        async with AsyncExitStack() as held:
            lease = None
            while lease is None and (look := await self._look(name)):
                folder = self._known.setdefault(name, _Folder())
                self._known.move_to_end(name)
                was_read, wait, folder.gone_at = False, 0.0, math.inf
                if not _is_settled(folder, look):
                    if look.files:
                        wait = await self._seconds_to_wait(folder, look.files)
                    if wait <= 0:
                        take = partial(self._take, name, look)
                        was_read = await self._versions.change(name, take)
                if folder.good:
                    lease = await self._lease_good(held, name, folder, look, was_read)
                elif _is_same(folder.bad_look, look):
                    kind, message = folder.fault
                    raise kind(message, parameter="lora_request")
                elif time.monotonic() + max(wait, 0) > deadline:
                    message = f"The files of the adapter {name!r} are still being written."
                    raise HttpError(503, f"{message} Try again once they are complete.", "model")
                else:
                    await asyncio.sleep(max(wait, _POLL_SECONDS))
            yield lease

    async def paths(self, only: str | None = None) -> dict[str, Path]:
        """The folder of each name that is served, or of just one."""
        if only is not None:
            return {only: look.folder} if (look := await self._look(only)) else {}
        served = {name for name, folder in self._known.items() if folder.good}
        return await self._scans.run(None, partial(self._dir.list, served))

    async def free(self, name: str) -> bool:
        """Free a name's memory, or all of it if its folder is gone. Returns whether it exists."""
        if not await self._look(name):
            return await self._forget(name)
        if (folder := self._known.get(name)) and (good := folder.good) and good.adapter:
            self._engine.remove_alias(good.adapter)
            good.adapter = folder.good_look = None
        return True

    async def sweep(self) -> None:
        """Follow the known folders between requests. A version that nobody asked for is still the
        one to fall back on, and a deleted folder's must not answer for a later one."""
        looks = await self._engine.run_in_thread(self._dir.look_at_all, list(self._known))
        for name, look in looks.items():
            if not (folder := self._known.get(name)):
                continue
            folder.gone_at = math.inf if look else min(folder.gone_at, time.monotonic())
            if time.monotonic() >= folder.gone_at + _GONE_SECONDS:
                await self._forget(name)
            if not (look and look.files and _has_changed(folder, look)):
                continue
            if await self._seconds_to_wait(folder, look.files) <= 0:
                await self._versions.change(name, partial(self._take, name, look))

    async def _look(self, name: str) -> Look | None:
        look = await self._engine.run_in_thread(self._dir.look, name)
        has_good = name in self._known and self._known[name].good
        return look if look and (has_good or not look.is_incomplete) else None

    async def _seconds_to_wait(self, folder: _Folder, files: AdapterFiles) -> float:
        """How long until the files have been still for long enough, if nothing more is written."""
        before = folder.good_look

        def measure() -> Activity:
            had_tokenizer = before is not None and len(before.fingerprint) > 2
            return activity_of(files, had_tokenizer and not files.tokenizer_files())

        marks, idle_seconds, is_unfinished = await self._engine.run_in_thread(measure)
        if marks != folder.marks:
            folder.marks, folder.marked_at = marks, time.monotonic()
        # With no version to fall back on, a leftover would mean a minute of errors.
        needed = _STALLED_SECONDS if is_unfinished and folder.good else STILL_SECONDS
        return needed - max(idle_seconds, time.monotonic() - folder.marked_at)

    async def _lease_good(
        self, held: AsyncExitStack, name: str, folder: _Folder, look: Look, was_read: bool
    ) -> Lease | None:
        """Lease the last good version, or forget it if its files are lost. A whole copy that
        this server's limits refuse raises `ValueError`, and stays for a start that allows it."""
        good = folder.good
        assert good is not None
        with suppress(DamagedError):
            async with AsyncExitStack() as own:
                lease = await own.enter_async_context(self._versions.lease(good, was_read))
                if was_read or lease.was_in_memory or await self._is_on_disk(folder, good, look):
                    held.push_async_exit(own.pop_all())
                    return lease
        if folder.good is good:
            folder.good = folder.good_look = None
            self._versions.drop(good)
        return None

    async def _is_on_disk(self, folder: _Folder, good: Version, look: Look) -> bool:
        if not (good.copy and good.adapter):
            return _is_same(folder.good_look, look)
        # Cleaners delete old files from temporary folders, and the name's own may still be good.
        weights = Path(good.adapter.folder, good.adapter.weights_file)
        return await self._engine.run_in_thread(os.path.exists, weights)

    async def _take(self, name: str, look: Look) -> bool:
        """Check a folder's new version, and switch to it if it is good. Returns whether it did."""
        folder = self._known.setdefault(name, _Folder())
        if _is_settled(folder, look):  # Another request has been here.
            return False
        version = Version(name, str(look.folder), keeps_tokenizer=False)
        try:
            await self._read(version, look)
            old = folder.good
            if not (old and old.copy == version.copy):
                await self._record(name, version)
            folder.good, folder.good_look, folder.bad_look, folder.marks = version, look, None, None
            self._versions.drop(old)
            return True
        except FilesChangedError:
            pass
        except VLLMValidationError as error:
            if not _is_same(await self._engine.run_in_thread(self._dir.look, name), look):
                return False
            if not _is_same(folder.bad_look, look):
                served = "Its last good version is served." if folder.good else "It is not served."
                logger.warning("%s %s", error, served)
            folder.bad_look, folder.failed_at = look, time.monotonic()
            folder.fault = type(error), str(error)
        finally:
            if folder.good is not version:
                self._versions.drop(version)
        return False

    async def _read(self, version: Version, look: Look) -> None:
        name, path = version.name, version.path
        with naming_the_adapter(name, path):
            if look.fault:
                raise look.fault
        async with self._engine.try_out(LocatedRequest(name, 1, path, files=look.files)) as adapter:
            if adapter.source and adapter.source.fingerprint != look.fingerprint:
                raise FilesChangedError
            with naming_the_adapter(name, path):
                await self._versions.on_disk(require_no_holes, look.files)
            try:
                await self._versions.copy(version, adapter)
            except OSError as error:
                self._versions.do_without_copy(version, adapter, error)
            if not _is_same(await self._engine.run_in_thread(self._dir.look, name), look):
                raise FilesChangedError

    async def _record(self, name: str, version: Version | None) -> None:
        """Record the last good version. Failing that, leave no record of an older one."""
        for record in *([version.record()] if version and version.copy else []), None:
            try:
                return await self._versions.write(self._records, name, record)
            except OSError as error:
                logger.warning("The version of the folder %r cannot be recorded: %s", name, error)

    async def _forget(self, name: str) -> bool:
        async def forget() -> bool:
            folder = self._known.pop(name, _Folder())
            good, folder.good = folder.good, None
            if good:
                await self._record(name, None)
                self._versions.drop(good)
            return bool(good)

        return await self._versions.change(name, forget)

    async def _make_room(self, num_bytes: int) -> bool:
        """Give up copies whose folders are unchanged or gone, least recently used first."""
        num_freed = 0
        for name, folder in list(self._known.items()):
            if num_freed >= num_bytes:
                break
            if (good := folder.good) and (copy := good.copy) and not self._versions.is_busy(name):
                size = self._versions.copies.sizes.get(copy, 0)
                if await self._versions.change(name, partial(self._give_up_copy, folder, good)):
                    num_freed += size
        return num_freed > 0

    async def _give_up_copy(self, folder: _Folder, good: Version) -> bool:
        look = await self._engine.run_in_thread(self._dir.look, good.name)
        is_spare = look is None or _is_same(folder.good_look, look)
        if look and look.files and folder.good_look is None:
            with suppress(OSError):
                is_spare = await self._versions.on_disk(hash_of, look.files) == good.copy
        if not is_spare or folder.good is not good:
            return False
        folder.good = None
        if look and look.files and folder.good_look and (adapter := good.whole_adapter()):
            folder.good = Version(good.name, good.path, keeps_tokenizer=False)
            self._versions.assign(folder.good, located_at(adapter, look.files))
        await self._record(good.name, None)
        self._versions.drop(good)
        return True


def _keep_records(records: Records, root: str | None, is_mounted: bool) -> list[Record]:
    """The records of the folders that `root` may still have. The others are deleted."""
    found, faults = records.read()
    for file_name, fault in faults.items():
        logger.warning("A folder's last good version is lost: %s", fault)
        assert records.folder is not None
        (records.folder / file_name).unlink()
    # A start without the flag, or before the disk is mounted, says nothing about the folders.
    kept = []
    for one in found:
        is_elsewhere = root and Path(one.path) != Path(root, one.name)
        if one.copy and not is_elsewhere and (os.path.isdir(one.path) or not is_mounted):
            kept.append(one)
        else:
            records.write(one.name, None)
    return kept


def _is_same(first: Look | None, second: Look) -> bool:
    return first is not None and (*first[:3], str(first.fault)) == (*second[:3], str(second.fault))


def _is_settled(folder: _Folder, look: Look) -> bool:
    """Whether it is known what to make of the folder as it is now."""
    if folder.good and _is_same(folder.good_look, look):
        return True
    return _is_same(folder.bad_look, look) and time.monotonic() < folder.failed_at + _RETRY_SECONDS


def _has_changed(folder: _Folder, look: Look) -> bool:
    """Whether a folder may hold a newer version than its last good one, and has not been tried."""
    if folder.good is None or _is_same(folder.bad_look, look):
        return False
    if folder.good_look:
        return not _is_same(folder.good_look, look)
    # Restored or freed. Reading all of those would fill the memory with adapters that nobody wants.
    return max(file[-1] for file in look.fingerprint) // 10**9 > folder.good.created
