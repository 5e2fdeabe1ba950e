"""The engine for asyncio programs: steps run on a thread, and each request is a generator."""

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.engine.inputs.snapshots import snapshot
from vllm_lora.engine.llm_engine import LLMEngine, id_in_use
from vllm_lora.engine.observer import EngineStats
from vllm_lora.engine.outputs.output_stream import OutputStream
from vllm_lora.engine.step_loop import StepLoop
from vllm_lora.engine.thread_pools import ThreadPools
from vllm_lora.exceptions import EngineDeadError
from vllm_lora.inputs import PromptType
from vllm_lora.lora.request import LoRARequest
from vllm_lora.outputs import CompletionOutput, RequestMetrics, RequestOutput
from vllm_lora.request import Adapter, Request
from vllm_lora.sampling_params import BeamSearchParams, SamplingParams

logger = logging.getLogger(__name__)

T = TypeVar("T")
AsyncEngineDeadError = EngineDeadError  # Older vLLM's name.
_STOP_SECONDS = 30


class _Unqueued:
    """A request whose adapter and prompt are being checked."""

    def __init__(self, checking: Coroutine[Any, Any, Request]) -> None:
        self.checking, self.is_aborted = asyncio.create_task(checking), False

    def abort(self) -> None:
        self.is_aborted = True
        with suppress(RuntimeError):  # Its loop was closed.
            self.checking.get_loop().call_soon_threadsafe(self.checking.cancel)


class AsyncLLMEngine:
    """Build it anywhere, and use it from any event loop."""

    def __init__(self, config: EngineConfig, log_requests: bool = False) -> None:
        self.llm_engine = LLMEngine(config)  # From here on, only the step loop may change it.
        self.input_processor = self.llm_engine.input_processor
        if (tokenizer := self.input_processor.prompts_for(None).tokenizer) is not None:
            tokenizer.encode("a")  # The first call may change its settings, which none may share.
        self.helpers = ThreadPools(self.input_processor)
        self.steps = StepLoop(self.llm_engine, self.helpers.stop_reading)
        self._log_requests = log_requests
        self._unqueued: dict[str, _Unqueued] = {}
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
            checks.unsupported("stat_loggers", "The server has /metrics.")
        log_requests = getattr(engine_args, "logs_requests", False)
        return cls(engine_args.create_engine_config(), log_requests)

    def generate(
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

        The arguments count as they are at this call. The generator raises `ValueError` for bad
        input, `GenerationError` if the request fails while it runs, and `EngineDeadError`.
        """
        return self._generate(
            snapshot(prompt),
            snapshot(sampling_params),
            request_id,
            snapshot(lora_request),
            priority,
            snapshot(tokenization_kwargs),
        )

    async def _generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | BeamSearchParams,
        request_id: str,
        lora_request: LoRARequest | None,
        priority: int,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        if not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string, got {type(request_id).__name__}.")
        await self.check_health()
        arrival_time = time.time()

        async def check() -> Request:
            adapter = None if lora_request is None else await self._resolve(lora_request)
            return await self.helpers.run(
                self.input_processor.check,
                *(request_id, prompt, sampling_params, arrival_time, lora_request, adapter),
                *(tokenization_kwargs, priority),
            )

        own = _Unqueued(check())
        try:
            if self._unqueued.setdefault(request_id, own) is not own:
                raise id_in_use(request_id)
            await asyncio.wait([own.checking])
            request = None if own.checking.cancelled() else own.checking.result()
            if request is None or own.is_aborted:
                del self._unqueued[request_id]
                yield _never_begun(request_id, sampling_params, lora_request, arrival_time)
                return
            async with self.running([request]) as outputs:
                del self._unqueued[request_id]
                if own.is_aborted:  # From another thread, just before it was queued.
                    await self.abort(request_id)
                async for output in outputs:
                    yield output
        finally:
            own.checking.cancel()
            if self._unqueued.get(request_id) is own:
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
        for unqueued in filter(None, map(self._unqueued.get, request_ids)):
            unqueued.abort()
        if self.is_running:  # Shielded, because its caller is often being cancelled.
            await asyncio.shield(asyncio.wrap_future(self.steps.abort(request_ids)))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        self.input_processor.preregistered.refuse_if_fixed("add_lora")
        if lora_request is None:
            checks.invalid("lora_request", lora_request, "a vllm_lora LoRARequest")
        await self.check_health()
        lora_request = snapshot(lora_request)
        return await self.add_checked_lora(lora_request, await self._resolve(lora_request))

    async def add_checked_lora(self, lora_request: LoRARequest, adapter: Adapter) -> bool:
        engine = self.llm_engine
        lora_id = await self._between_steps(engine.name_adapter, lora_request, adapter)
        if engine.cache is not None and not engine.cache.holds(adapter.digest):
            await self.helpers.fetch(engine.cache, adapter)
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
        """As `LLMEngine`'s. An adapter that has not been loaded is read on the caller's thread."""
        return self.llm_engine.get_tokenizer(lora_request)

    def get_num_unfinished_requests(self) -> int:
        return self.llm_engine.get_num_unfinished_requests() if self.is_running else 0

    def stats(self) -> EngineStats:
        return self.llm_engine.stats()

    async def audit(self) -> None:
        """`LLMEngine.audit`, once every earlier call has taken effect."""
        await self._between_steps(self.llm_engine.audit)

    async def check_health(self) -> None:
        if not self.is_running:
            raise self.dead_error

    @property
    def is_running(self) -> bool:
        return self.steps.is_running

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
    if steps.is_forked:
        return
    steps.stop()
    if steps.thread is not threading.current_thread():
        steps.thread.join(timeout)


def _never_begun(
    request_id: str, params: Any, lora_request: LoRARequest | None, arrival_time: float
) -> RequestOutput:
    samples = [
        CompletionOutput(index, "", [], None, None, "abort", None, lora_request)
        for index in range(getattr(params, "n", 1))
    ]
    metrics = RequestMetrics(arrival_time, finished_time=time.time())
    return RequestOutput(request_id, None, [], None, samples, True, metrics, lora_request, 0)


def _log(request: Request) -> None:
    logger.info(
        "Request %r: %d prompt tokens, adapter %r, %s.",
        request.request_id,
        len(request.prompt_token_ids),
        request.lora_request and request.lora_request.name,
        request.rules.beam_search or request.rules.params,
    )
