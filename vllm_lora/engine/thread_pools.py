"""Thread pools for the work that neither the step loop nor the event loop may wait on."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from vllm_lora.engine.lora_manager import LoRAManager
from vllm_lora.host.openmp import beside_steps
from vllm_lora.lora.request import LoRARequest
from vllm_lora.lora.sources import is_downloaded
from vllm_lora.request import Adapter

_Caller = tuple[Callable[[], Any], "Future[Any]"]
# Each may hold twice its adapter's size while it reads.
_READING_THREADS = 4
_TEXT_THREADS = 4
# More of each kind, for tenants that have no job running.
_SPARE_TEXT_THREADS, _SPARE_READING_THREADS = 12, 2

# Whose turn a task's work on these pools takes.
current_tenant: ContextVar[Hashable] = ContextVar("tenant", default=None)


class FairThreads:
    """A thread pool that no tenant can fill: its spare threads take only a tenant's first job.

    A tenant's further jobs wait in a queue of its own, and cost nothing if they are cancelled.
    """

    def __init__(self, num_threads: int, num_spare: int, name: str) -> None:
        self._pool, self._num_threads = (
            ThreadPoolExecutor(num_threads + num_spare, name),
            num_threads,
        )
        self._lock = threading.RLock()
        self._waiting: dict[Hashable, deque[_Caller]] = {}
        self._running: Counter[Hashable] = Counter()

    def submit[T](self, tenant: Hashable, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            self._waiting.setdefault(tenant, deque()).append((work, future))
            self._start_jobs(tenant)
        return future

    def shutdown(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _start_jobs(self, tenant: Hashable) -> None:
        while (jobs := self._waiting.get(tenant)) and (
            tenant not in self._running or self._running.total() < self._num_threads
        ):
            work, future = jobs.popleft()
            if not jobs:
                del self._waiting[tenant]
            if not future.cancelled():
                self._pool.submit(self._run, tenant, work, future)
                self._running[tenant] += 1

    def _run[T](self, tenant: Hashable, work: Callable[[], T], future: "Future[T]") -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del work, future  # An exception's traceback holds this frame.
            with self._lock:
                self._running[tenant] -= 1
                if not self._running[tenant]:
                    del self._running[tenant]
                self._start_jobs(tenant)


class SharedWork:
    """A thread pool that runs one job for a key at a time. Callers who come before a run begins
    share it, so no result is older than its call. A run whose callers have all left is skipped."""

    def __init__(self, num_threads: int, name: str, num_spare: int = 0) -> None:
        self._pool = FairThreads(num_threads, num_spare, name)
        self._lock = threading.RLock()  # The garbage collector may `close` it on any thread.
        self._waiting: dict[Hashable, list[_Caller]] = {}
        self._running: dict[Hashable, list[_Caller]] = {}
        self._refusal: Callable[[], Exception] | None = None

    async def run[T](self, key: Hashable, work: Callable[[], T]) -> T:
        """Await the next run for a key. Of the callers who share it, one's `work` is called."""
        own: Future[T] = Future()
        with self._lock:
            if self._refusal:
                raise self._refusal()
            if key not in self._waiting and key not in self._running:
                self._queue_turn(key, current_tenant.get())
            self._waiting.setdefault(key, []).append((work, own))
        return await asyncio.wrap_future(own)

    def close(self, refusal: Callable[[], Exception]) -> None:
        """Fail every caller with this error, now and later."""
        with self._lock:
            self._refusal = refusal
            for callers in *self._waiting.values(), *self._running.values():
                _answer(callers, None, refusal())
            self._pool.shutdown()

    def _queue_turn(self, key: Hashable, tenant: Hashable) -> None:
        self._pool.submit(tenant, partial(self._take_turn, key, tenant))

    def _take_turn(self, key: Hashable, tenant: Hashable) -> None:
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
                self._queue_turn(key, tenant)


def _answer(callers: list[_Caller], result: Any, error: BaseException | None) -> None:
    for _, future in callers:
        with suppress(InvalidStateError):  # It has left, or was refused.
            future.set_result(result) if error is None else future.set_exception(error)


class ThreadPools:
    """A pool each for prompts, adapter reads and downloads, so none waits for a slower kind."""

    def __init__(self, manager: LoRAManager) -> None:
        self._manager = manager
        self._text = FairThreads(_TEXT_THREADS, _SPARE_TEXT_THREADS, "text")
        self._reads = SharedWork(_READING_THREADS, "adapter-reader", _SPARE_READING_THREADS)
        self._downloads = SharedWork(_READING_THREADS, "adapter-downloader", _SPARE_READING_THREADS)

    async def run[T](self, work: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Run quick work on a thread: tokenising, a template, or a look at the file system."""
        job = partial(work, *arguments, **keywords)
        return await asyncio.wrap_future(self._text.submit(current_tenant.get(), job))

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
