"""Threads for the work that neither the step loop nor the event loop may wait on."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from vllm_lora.engine.admission import Admission
from vllm_lora.engine.step_loop import fulfil
from vllm_lora.lora.request import LoRARequest
from vllm_lora.openmp import beside_steps
from vllm_lora.request import Adapter

T = TypeVar("T")

_TEXT_THREADS = 8
# Each may hold twice its adapter's size while it reads.
_READING_THREADS = 4


class HelperThreads:
    """Adapters have threads of their own, so that a download delays no other adapter's prompts."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._text = ThreadPoolExecutor(_TEXT_THREADS, "text")
        self._reading = ThreadPoolExecutor(_READING_THREADS, "adapter-reader")
        self._reads: dict[tuple[str, str], Future[Adapter | None]] = {}  # By name and path.

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """For tokenising, templates and looks at the file system."""
        return await asyncio.wrap_future(self._text.submit(work, *arguments))

    async def read(self, work: Callable[..., T], *arguments: Any) -> T:
        """For work on an adapter's weights."""
        return await asyncio.wrap_future(self._reading.submit(beside_steps, work, *arguments))

    async def resolve(self, lora_request: LoRARequest) -> tuple[Adapter, float | None]:
        """The adapter that its files hold now, and the seconds that this call spent on reading
        them, if it did. Requests that arrive together share one read."""
        self._admission.look_up(lora_request)
        key = str(lora_request.name), lora_request.path
        if (ahead := self._reads.get(key)) and not lora_request.load_inplace:
            with suppress(ValueError):  # The files may have changed since it began.
                await _outcome(ahead)
        if known := await self.run(self._admission.recall, lora_request):
            return known, None
        # One that began since this call did has seen files at least as new as the caller's.
        read = None if lora_request.load_inplace else self._reads.get(key)
        began = None
        if read is None or read is ahead:
            began = time.monotonic()
            read = self._reading.submit(beside_steps, self._admission.resolve, lora_request)
            self._reads[key] = read
            read.add_done_callback(lambda _: self._reads.pop(key, None))
        adapter = await _outcome(read)
        assert adapter is not None
        return adapter, None if began is None else time.monotonic() - began


async def _outcome(shared: "Future[T]") -> T:
    """Cancelling this leaves the work to the others who wait for it."""
    own: Future[T] = Future()
    shared.add_done_callback(lambda _: fulfil(shared.result, own))
    return await asyncio.wrap_future(own)
