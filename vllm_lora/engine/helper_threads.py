"""Threads for the work that neither the step loop nor the event loop may wait on."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from vllm_lora.engine.admission import Admission
from vllm_lora.engine.shared_work import SharedWork
from vllm_lora.lora.request import LoRARequest
from vllm_lora.lora.sources import is_downloaded
from vllm_lora.openmp import beside_steps
from vllm_lora.platforms.interface import AdapterCache
from vllm_lora.request import Adapter

T = TypeVar("T")

_TEXT_THREADS = 8
# Each may hold twice its adapter's size while it reads.
_READING_THREADS = 4


class HelperThreads:
    """Prompts, folders and downloads each have their own, so that none waits for a slower kind."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._text = ThreadPoolExecutor(_TEXT_THREADS, "text")
        self._reads = SharedWork(_READING_THREADS, "adapter-reader")
        self._downloads = SharedWork(_READING_THREADS, "adapter-downloader")

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """For tokenising, templates and quick looks at the file system."""
        return await asyncio.wrap_future(self._text.submit(work, *arguments))

    async def fetch(self, cache: AdapterCache, adapter: Adapter) -> None:
        await self._reads.run(adapter, partial(beside_steps, cache.fetch, adapter))

    async def resolve(self, lora_request: LoRARequest) -> tuple[Adapter, float | None]:
        """The adapter that its files hold now, and the seconds that reading them took. Of requests
        that share a read, only one is told the seconds."""
        admission, seconds = self._admission, None
        path = (admission.look_up(lora_request) or lora_request).path

        def read() -> Adapter | None:
            nonlocal seconds
            if known := admission.recall(lora_request):  # The run before this one has read it.
                return known
            began = time.monotonic()
            adapter = beside_steps(admission.resolve, lora_request)
            seconds = time.monotonic() - began
            return adapter

        adapter, is_remote = await self.run(
            lambda: (admission.recall(lora_request), is_downloaded(path))
        )
        if adapter is None:
            key = str(lora_request.name), path, bool(lora_request.load_inplace)
            adapter = await (self._downloads if is_remote else self._reads).run(key, read)
        assert adapter is not None
        return adapter, seconds

    def stop_reading(self, refusal: Callable[[], Exception]) -> None:
        self._reads.close(refusal)
        self._downloads.close(refusal)
