"""The versions that names mean: reading one, copying it, leasing it and letting it go."""

import asyncio
import dataclasses
import errno
import logging
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.lora_manager import Lease
from vllm_lora.entrypoints.server.protocol.errors import HttpError
from vllm_lora.entrypoints.server.state.copies import Copies, FilesChangedError, NoRoomError
from vllm_lora.entrypoints.server.state.records import Record, Records
from vllm_lora.lora.peft_format.files import AdapterFiles, Source
from vllm_lora.lora.request import LoRARequest
from vllm_lora.lora.sources import local
from vllm_lora.request import Adapter

logger = logging.getLogger(__name__)

_DISK_THREADS = 4


class DamagedError(HttpError):
    """What was stored for a name is gone, or is not what was written."""

    def __init__(self, name: str, cause: str) -> None:
        message = f"The adapter {name!r} cannot be served: {cause}. Load it again, or unload it."
        super().__init__(500, message, "model")


class UncopyableError(OSError):
    def __init__(self) -> None:
        super().__init__("this platform reads it from more than the files that PEFT saves")


@dataclass(eq=False)
class Version:
    """One content under one name. With no `copy`, it is read back from where it came from."""

    name: str
    path: str
    created: int = field(default_factory=lambda: int(time.time()))
    copy: str | None = None
    adapter: Adapter | None = None  # None until a restored one is first used.
    # Gives None once a tokenizer with a key has left memory, which it can unless `keeps_tokenizer`.
    tokenizer: Callable[[], Any] = lambda: None
    keeps_tokenizer: bool = True
    is_dropped: bool = False
    damaged_at: int | None = None  # `Versions.num_copied` when its copy failed its check.
    restoring: asyncio.Lock = field(default_factory=asyncio.Lock)

    def record(self) -> Record:
        return Record(self.name, self.path, self.created, self.copy)

    def whole_adapter(self) -> Adapter | None:
        """The adapter with its tokenizer, or None if that takes a read."""
        if self.adapter is None or not self.adapter.tokenizer_key:
            return self.adapter
        tokenizer = self.tokenizer()
        return None if tokenizer is None else dataclasses.replace(self.adapter, tokenizer=tokenizer)


class Versions:
    """Keeps each version's copy on disk, and its weights from being freed, until it is dropped.

    Use it on the event loop only. The disk is left to its threads.
    """

    def __init__(self, engine: AsyncLLMEngine, copies: Copies) -> None:
        self.engine, self.copies, self.num_copied = engine, copies, 0
        # Two pools, so that an unload does not wait for other names' copies.
        self._copying = ThreadPoolExecutor(_DISK_THREADS, "adapter-copier")
        self._recording = ThreadPoolExecutor(_DISK_THREADS, "name-recorder")
        self._changes: set[asyncio.Task[Any]] = set()
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        # Gives up so many bytes of copies that can be spared, and returns whether there were any.
        self.make_room: Callable[[int], Coroutine[Any, Any, bool]] | None = None

    async def change[T](self, name: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a change of a name after the earlier ones. Once it has begun, it runs to its end even
        if the caller hangs up, so that memory and disk agree."""
        turn = self._turns.setdefault(name, asyncio.Lock())
        await turn.acquire()
        self._changes.add(task := asyncio.create_task(work()))

        def end(_: object) -> None:
            turn.release()
            self._changes.remove(task)
            if not task.cancelled():
                task.exception()  # Its caller may have left.

        task.add_done_callback(end)
        return await asyncio.shield(task)

    def is_busy(self, name: str) -> bool:
        return name in self._turns and self._turns[name].locked()

    def restored(self, record: Record) -> Version:
        assert record.copy is not None
        self.copies.hold(record.copy)
        return Version(record.name, record.path, record.created, record.copy)

    async def copy(self, version: Version, adapter: Adapter) -> None:
        """Give a new version this adapter, just read, and a copy of its files. Raises
        `FilesChangedError`, or `OSError` if the copy cannot be written."""
        files, fingerprint, was_settled = source_of(adapter)
        while version.copy is None:
            try:
                version.copy = await self.on_disk(self.copies.add, files, fingerprint)
            except NoRoomError as error:
                could_fit = error.num_bytes <= self.copies.max_bytes
                if not (could_fit and self.make_room and await self.make_room(error.excess)):
                    raise
        self.num_copied += 1
        own = self.copies.files(version.copy, adapter.weights_file)
        self.assign(version, located_at(adapter, own))
        if not was_settled:  # A write so soon after another leaves no trace in the timestamps.
            try:
                async with self.engine.try_out(
                    LoRARequest(version.name, 1, str(own.folder))
                ) as copied:
                    is_same = same_content(adapter, copied)
            except ValueError:
                is_same = False
            if not is_same:
                raise FilesChangedError if adapter.source else UncopyableError

    def do_without_copy(self, version: Version, adapter: Adapter, error: Exception) -> None:
        """Serve a version whose `copy` has failed from its own files."""
        message = "Adapter %r has no copy (%s), so its own files must stay as they are. %s"
        logger.warning(message, version.name, error, "See --max-state-bytes and --state-dir.")
        self.release(version.copy)
        version.copy = None
        self.assign(version, adapter)

    def assign(self, version: Version, adapter: Adapter) -> None:
        if not version.is_dropped:
            self.engine.add_alias(adapter)
            if version.adapter:
                self.engine.remove_alias(version.adapter)
        version.adapter = dataclasses.replace(adapter, source=None)
        if adapter.tokenizer_key:  # A plug-in's tokenizer has none, and stays in its adapter.
            tokenizer = adapter.tokenizer
            version.adapter = dataclasses.replace(version.adapter, tokenizer=None)
            keeps = version.keeps_tokenizer
            version.tokenizer = (lambda: tokenizer) if keeps else weakref.ref(tokenizer)

    def drop(self, version: Version | None) -> None:
        """Let a version go. Its copy and its weights stay until its requests have ended."""
        if version and not version.is_dropped:
            version.is_dropped = True
            if version.adapter:
                self.engine.remove_alias(version.adapter)
            self.release(version.copy)

    def release(self, copy: str | None) -> None:
        if copy and self.copies.release(copy):
            with suppress(RuntimeError):  # After `close`, it is left for the next start.
                self._recording.submit(self.copies.tidy)

    @asynccontextmanager
    async def lease(self, version: Version, was_read: bool = False) -> AsyncIterator[Lease]:
        """Hold a version and its copy for a request. Raises `DamagedError` or `ValueError`."""
        if copy := version.copy:
            self.copies.hold(copy)
        try:
            if (adapter := version.whole_adapter()) is None:
                async with version.restoring:
                    adapter = version.whole_adapter() or await self._restore(version, copy)
                was_read = True
            lora_request = LoRARequest(version.name, 1, version.path)
            with self.engine.lease_adapter(lora_request, adapter, was_read) as lease:
                yield lease
        finally:
            self.release(copy)

    async def write(self, records: Records, name: str, record: Record | None) -> None:
        await asyncio.wrap_future(self._recording.submit(records.write, name, record))

    async def tidy(self) -> None:
        await asyncio.wrap_future(self._recording.submit(self.copies.tidy))

    async def on_disk[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Run work that reads or writes whole adapters, paced like a load."""

        def run() -> T:
            with self.engine.pacing():
                return work(*arguments)

        return await asyncio.wrap_future(self._copying.submit(run))

    def close(self) -> None:
        """Wait for the writes that have begun: none may come after the folder is unlocked."""
        for pool in self._copying, self._recording:
            pool.shutdown(cancel_futures=True)

    async def _restore(self, version: Version, copy: str | None) -> Adapter:
        if copy is None:
            raise DamagedError(version.name, "it has left memory, and the server has no copy")
        files = None
        if version.damaged_at != self.num_copied:  # Only another load can have mended it.
            began_at = self.num_copied
            try:
                files = await self.on_disk(self.copies.verified, copy)
            except OSError as error:
                message = f"The copy of the adapter {version.name!r} cannot be read: {error}."
                logger.error("%s", message)
                raise HttpError(500, message, "model") from error
            if files is None:
                version.damaged_at = began_at
                logger.error("The copy %s of adapter %r is damaged.", copy, version.name)
        if files is None:
            raise DamagedError(version.name, "the server's copy of it is missing or damaged")
        try:
            async with self.engine.try_out(LoRARequest(version.name, 1, str(files.folder))) as read:
                self.assign(version, read)
                return read
        except ValueError as error:  # The model or its limits have changed since it was loaded.
            logger.error("%s", error)
            raise


def source_of(adapter: Adapter) -> Source:
    """The files that an adapter was just read from. A plug-in's resolver gives only the folder."""
    if adapter.source:
        return adapter.source
    try:
        files = local.locate(adapter.folder)
    except ValueError as error:
        raise UncopyableError from error
    return Source(files, files.fingerprint(), was_settled=False)


def located_at(adapter: Adapter, files: AdapterFiles) -> Adapter:
    return dataclasses.replace(
        adapter, folder=str(files.folder), weights_file=files.weights.name, address=None
    )


def same_content(first: Adapter, second: Adapter | None) -> bool:
    """Whether two adapters have the same tensors, settings and tokenizer."""
    if second is None or (first.tokenizer is None) != (second.tokenizer is None):
        return False
    return (first.digest, first.tokenizer_key) == (second.digest, second.tokenizer_key)


def unwritable(name: str, error: OSError) -> HttpError:
    """The refusal of a load or an unload whose state could not be written."""
    problem = f"The adapter {name!r} is left as it was"
    if isinstance(error, NoRoomError) or error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "Unload others, raise --max-state-bytes, or give --state-dir a larger disk."
        return HttpError(507, f"{problem}, as the state folder has no room: {error}. {advice}")
    logger.error("%s. The state folder cannot be written: %s", problem, error)
    return HttpError(500, f"{problem}, as the folder of --state-dir cannot be written: {error}.")
