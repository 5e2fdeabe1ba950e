"""The engine for asyncio programs: steps run on a thread, and each request is a generator."""

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.engine.awaitable_tokenizer import awaitable_copy
from vllm_lora.engine.helper_threads import HelperThreads
from vllm_lora.engine.llm_engine import LLMEngine, id_in_use
from vllm_lora.engine.output_stream import OutputStream
from vllm_lora.engine.step_loop import StepLoop
from vllm_lora.exceptions import EngineDeadError
from vllm_lora.inputs import PromptType
from vllm_lora.lora.request import LoRARequest
from vllm_lora.outputs import RequestOutput
from vllm_lora.request import Adapter, Request
from vllm_lora.sampling_params import BeamSearchParams, SamplingParams

logger = logging.getLogger(__name__)

T = TypeVar("T")
AsyncEngineDeadError = EngineDeadError  # Older vLLM's name.
_STOP_SECONDS = 30


class AsyncLLMEngine:
    """Build it anywhere, and use it from any event loop."""

    def __init__(self, config: EngineConfig, log_requests: bool = False) -> None:
        self.llm_engine = LLMEngine(config)  # From here on, only the step loop may change it.
        self.admission = self.llm_engine.admission
        if (tokenizer := self.admission.prompts_for(None).tokenizer) is not None:
            tokenizer.encode("a")  # The first call may change its settings, which none may share.
        self.helpers, self.steps = HelperThreads(self.admission), StepLoop(self.llm_engine)
        self._log_requests = log_requests
        self._unqueued: dict[str, threading.Event] = {}  # By id: whether it has been aborted.
        self._tokenizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        weakref.finalize(self, _stop, self.steps, _STOP_SECONDS)

    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        start_engine_loop: bool = True,
        usage_context: Any = None,
        stat_loggers: Any = None,
    ) -> "AsyncLLMEngine":
        if stat_loggers:
            checks.refuse("stat_loggers", "The server has /metrics.")
        log_requests = getattr(engine_args, "logs_requests", False)
        return cls(engine_args.create_engine_config(), log_requests)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | BeamSearchParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the request's outputs. Closing or cancelling the generator aborts the request.

        Raises `ValueError` for bad input, `GenerationError` if the request fails while it runs,
        and `EngineDeadError`.
        """
        if not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string, got {type(request_id).__name__}.")
        await self.check_health()
        arrival_time, aborted = time.time(), threading.Event()
        if self._unqueued.setdefault(request_id, aborted) is not aborted:
            raise id_in_use(request_id)
        try:
            adapter = None if lora_request is None else await self._resolve(lora_request)
            request = await self.helpers.run(
                self.admission.check,
                *(request_id, prompt, sampling_params, arrival_time, lora_request, adapter),
                *(tokenization_kwargs, priority),
            )
            async with self.running([request]) as outputs:
                del self._unqueued[request_id]
                if aborted.is_set():
                    await self.abort(request_id)
                async for output in outputs:
                    yield output
        finally:
            if self._unqueued.get(request_id) is aborted:
                del self._unqueued[request_id]

    @asynccontextmanager
    async def running(self, requests: Sequence[Request]) -> AsyncIterator[OutputStream]:
        """Queue all of these checked requests or none. They do not outlive the block."""
        stream = OutputStream(requests)
        try:
            await asyncio.wrap_future(self.steps.submit(stream))
            for request in requests if self._log_requests else ():
                _log(request)
            yield stream
        finally:
            if stream.unfinished:
                self.steps.drop(stream)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each generator ends on an output whose `finish_reason` is "abort". Unknown ids are
        ignored."""
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        for aborted in filter(None, map(self._unqueued.get, request_ids)):
            aborted.set()
        if self.is_running:
            await asyncio.wrap_future(self.steps.abort(request_ids))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        self.admission.preregistered.refuse_if_fixed("add_lora")
        if lora_request is None:
            checks.reject("lora_request", lora_request, "a vllm_lora LoRARequest")
        return await self.add_checked_lora(lora_request, await self._resolve(lora_request))

    async def add_checked_lora(self, lora_request: LoRARequest, adapter: Adapter) -> bool:
        engine = self.llm_engine
        lora_id = await self._between_steps(engine.name_adapter, lora_request, adapter)
        if engine.cache is not None and not engine.cache.holds(adapter.digest):
            await self.helpers.read(engine.cache.fetch, adapter)
        return await self._between_steps(engine.catalog.is_loaded, lora_id)

    async def remove_lora(self, lora_id: int) -> bool:
        return await self._between_steps(self.llm_engine.remove_lora, lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        return await self._between_steps(self.llm_engine.pin_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return await self._between_steps(self.llm_engine.list_loras)

    async def reset_prefix_cache(self) -> bool:
        return await self._between_steps(self.llm_engine.reset_prefix_cache)

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Any:
        """As `LLMEngine`'s. The result may also be awaited."""
        tokenizer = self.llm_engine.get_tokenizer(lora_request)
        if tokenizer not in self._tokenizers:
            self._tokenizers[tokenizer] = awaitable_copy(tokenizer)
        return self._tokenizers[tokenizer]

    def get_num_unfinished_requests(self) -> int:
        return self.llm_engine.get_num_unfinished_requests() if self.is_running else 0

    async def check_health(self) -> None:
        if not self.is_running:
            raise self.dead_error

    @property
    def is_running(self) -> bool:
        return self.steps.cause_of_end is None

    is_stopped = errored = property(lambda self: not self.is_running)

    @property
    def dead_error(self) -> EngineDeadError:
        return self.steps.dead_error()

    def shutdown(self, timeout: float | None = None) -> None:
        """Wait for the current step, and stop. Unfinished requests raise `EngineDeadError`."""
        _stop(self.steps, timeout)

    async def _resolve(self, lora_request: LoRARequest) -> Adapter:
        return (await self.helpers.resolve(lora_request))[0]

    async def _between_steps(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.steps.call(partial(function, *arguments)))


def _stop(steps: StepLoop, timeout: float | None) -> None:
    """Python must not exit while the thread is inside torch."""
    steps.stop()
    if steps.thread is not threading.current_thread():
        steps.thread.join(timeout)


def _log(request: Request) -> None:
    logger.info(
        "Request %r: %d prompt tokens, adapter %r, %s.",
        request.request_id,
        len(request.prompt_token_ids),
        request.lora_request and request.lora_request.name,
        request.rules.beam_search or request.rules.params,
    )
