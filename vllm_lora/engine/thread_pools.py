"""Thread pools for the work that neither the step loop nor the event loop may wait on."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from vllm_lora.engine.lora_manager import LoRAManager
from vllm_lora.host.openmp import beside_steps
from vllm_lora.lora.request import LoRARequest
from vllm_lora.lora.sources import is_downloaded
from vllm_lora.request import Adapter

T = TypeVar("T")
_Caller = tuple[Callable[[], Any], "Future[Any]"]
_TEXT_THREADS = 8
# Each may hold twice its adapter's size while it reads.
_READING_THREADS = 4


class SharedWork:
    """A thread pool that runs one job for a key at a time. Callers who come before a run begins
    share it, so no result is older than its call. A run whose callers have all left is skipped."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(num_threads, name)
        self._lock = threading.RLock()  # The garbage collector may `close` it on any thread.
        self._waiting: dict[Hashable, list[_Caller]] = {}
        self._running: dict[Hashable, list[_Caller]] = {}
        self._refusal: Callable[[], Exception] | None = None

    async def run(self, key: Hashable, work: Callable[[], T]) -> T:
        """Await the next run for a key. Of the callers who share it, one's `work` is called."""
        own: Future[T] = Future()
        with self._lock:
            if self._refusal:
                raise self._refusal()
            if key not in self._waiting and key not in self._running:
                self._pool.submit(self._take_turn, key)
            self._waiting.setdefault(key, []).append((work, own))
        return await asyncio.wrap_future(own)

    def close(self, refusal: Callable[[], Exception]) -> None:
        """Fail every caller with this error, now and later."""
        with self._lock:
            self._refusal = refusal
            for callers in *self._waiting.values(), *self._running.values():
                _answer(callers, None, refusal())
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self, key: Hashable) -> None:
        with self._lock:
            callers = [caller for caller in self._waiting.pop(key) if not caller[1].done()]
            self._running[key] = callers
        try:
            if callers:
                _answer(callers, callers[0][0](), None)
        except BaseException as error:
            _answer(callers, None, error)
        with self._lock:
            del self._running[key]
            if key in self._waiting and not self._refusal:
                self._pool.submit(self._take_turn, key)


def _answer(callers: list[_Caller], result: Any, error: BaseException | None) -> None:
    for _, future in callers:
        with suppress(InvalidStateError):  # It has left, or was refused.
            future.set_result(result) if error is None else future.set_exception(error)


class ThreadPools:
    """A pool each for prompts, adapter reads and downloads, so none waits for a slower kind."""

    def __init__(self, manager: LoRAManager) -> None:
        self._manager = manager
        self._text = ThreadPoolExecutor(_TEXT_THREADS, "text")
        self._reads = SharedWork(_READING_THREADS, "adapter-reader")
        self._downloads = SharedWork(_READING_THREADS, "adapter-downloader")

    async def run(self, work: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Run quick work on a thread: tokenising, a template, or a look at the file system."""
        return await asyncio.wrap_future(self._text.submit(work, *arguments, **keywords))

    async def fetch(self, adapter: Adapter) -> None:
        """Bring a resolved adapter back into host memory, if it has left."""
        if (cache := self._manager.cache) is not None and not cache.holds(adapter.digest):
            await self._reads.run(adapter, partial(beside_steps, cache.fetch, adapter))

    async def resolve(self, lora_request: LoRARequest) -> tuple[Adapter, float | None]:
        """The adapter that a request's files hold now, and the seconds that reading them took. Of
        requests that share a read, only one is told the seconds."""
        manager, seconds = self._manager, None
        path = manager.look_up(lora_request).path

        def read() -> Adapter:
            nonlocal seconds
            if known := manager.recall(lora_request):  # The run before this one has read it.
                return known
            began = time.monotonic()
            adapter = beside_steps(manager.resolve, lora_request)
            seconds = time.monotonic() - began
            return adapter

        adapter, is_remote = await self.run(
            lambda: (manager.recall(lora_request), is_downloaded(path))
        )
        if adapter is None:
            key = str(lora_request.name), path, bool(lora_request.load_inplace)
            adapter = await (self._downloads if is_remote else self._reads).run(key, read)
        return adapter, seconds

    def stop_reading(self, refusal: Callable[[], Exception]) -> None:
        self._reads.close(refusal)
        self._downloads.close(refusal)
