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
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from typing import Any

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.engine.inputs.snapshots import snapshot
from vllm_lora.engine.llm_engine import LLMEngine, id_in_use
from vllm_lora.engine.lora_manager import Lease
from vllm_lora.engine.observer import EngineStats, Observer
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
    """An `LLMEngine` on a thread of its own. Build it anywhere, and use it from any event loop."""

    def __init__(self, config: EngineConfig, log_requests: bool = False) -> None:
        self._engine = engine = LLMEngine(config)  # From here on, only the step loop may change it.
        self._inputs, self._loras = engine.input_processor, engine.lora_manager
        if (tokenizer := self._inputs.encoder_for(None).tokenizer) is not None:
            tokenizer.encode("a")  # The first call may change its settings, which none may share.
        self._pools = ThreadPools(self._loras)
        self._steps = StepLoop(engine, self._pools.stop_reading)
        self._loras.between_steps = self._steps.tell
        self.capacity, self.default_sampling = engine.capacity, engine.default_sampling
        self.max_model_len, self.has_lora = self._inputs.max_model_len, self._loras.is_enabled
        # The parts of `generate`, for front doors that render prompts or queue several at once.
        self.run_in_thread, self.encoder_for = self._pools.run, self._inputs.encoder_for
        self.process_input, self.refuse_if_fixed = self._inputs.process, self._loras.refuse_if_fixed
        # For a server, which keeps its own names for adapters.
        self.model_info, self.is_fixed = engine.model_info, self._loras.is_fixed
        self.add_alias, self.remove_alias = self._loras.add_alias, self._loras.remove_alias
        self.lease_adapter = partial(self._loras.lease, has_id=False)
        self._log_requests = log_requests
        self._unqueued: dict[str, _Unqueued] = {}
        weakref.finalize(self, _stop, self._steps, _STOP_SECONDS)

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
        arrival_time, leases = time.time(), AsyncExitStack()

        async def check() -> Request:
            return await self.run_in_thread(
                self.process_input,
                request_id,
                prompt,
                sampling_params,
                await leases.enter_async_context(self.lease(lora_request)),
                arrival_time=arrival_time,
                tokenization_kwargs=tokenization_kwargs,
                priority=priority,
            )

        own = _Unqueued(check())
        try:
            if self._unqueued.setdefault(request_id, own) is not own:
                raise id_in_use(request_id)
            await asyncio.wait([own.checking])
            request = None if own.checking.cancelled() else own.checking.result()
            if request is None or own.is_aborted:
                del self._unqueued[request_id]
                await leases.aclose()
                yield _never_begun(request_id, sampling_params, lora_request, arrival_time)
                return
            async with self.running([request]) as outputs:
                await leases.aclose()  # The queued request has its own.
                del self._unqueued[request_id]
                if own.is_aborted:  # From another thread, just before it was queued.
                    await self.abort(request_id)
                async for output in outputs:
                    yield output
        finally:
            own.checking.cancel()
            if self._unqueued.get(request_id) is own:
                del self._unqueued[request_id]
            await leases.aclose()

    @asynccontextmanager
    async def lease(self, lora_request: LoRARequest | None) -> AsyncIterator[Lease]:
        """Read and check an adapter beside the steps, and hold that version during the block."""
        if lora_request is None:
            yield Lease()
            return
        adapter, seconds = await self._pools.resolve(lora_request)
        if seconds is not None and self._engine.observer:
            self._engine.observer.adapter_read(seconds)
        with self._loras.lease(lora_request, adapter, was_read=seconds is not None) as lease:
            yield lease

    def lease_name(self, name: str, path: str) -> AbstractAsyncContextManager[Lease]:
        """Lease the adapter at `path`, under an id that goes with the name."""
        return self.lease(self._loras.name_for(name, path))

    @asynccontextmanager
    async def try_out(self, lora_request: LoRARequest) -> AsyncIterator[Adapter]:
        """Read and check an adapter. After the block it is freed, unless it has an alias."""
        async with self.lease(lora_request) as lease:
            assert lease.adapter is not None
            try:
                yield lease.adapter
            finally:
                self._loras.discard(lease.adapter)

    @asynccontextmanager
    async def running(self, requests: Sequence[Request]) -> AsyncIterator[OutputStream]:
        """Queue all of these checked requests or none. They do not outlive the block."""
        stream = OutputStream(requests)
        try:
            await asyncio.wrap_future(self._steps.submit(stream))
            for request in requests if self._log_requests else ():
                _log(request)
            yield stream
        finally:
            if stream.unfinished:
                self._steps.drop(stream)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Abort requests, whose generators end on an "abort" output. Unknown ids are ignored."""
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        for unqueued in filter(None, map(self._unqueued.get, request_ids)):
            unqueued.abort()
        if self.is_running:  # Shielded, because its caller is often being cancelled.
            await asyncio.shield(asyncio.wrap_future(self._steps.abort(request_ids)))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        self._loras.refuse_if_fixed("add_lora")
        await self.check_health()
        lora_request = snapshot(lora_request)
        lora_id = self._loras.look_up(lora_request).lora_int_id
        async with self.lease(lora_request) as lease:
            assert lease.adapter is not None
            await self._between_steps(self._loras.add, lora_id, lease.adapter)
            await self._pools.fetch(lease.adapter)
        return await self._between_steps(self._loras.is_loaded, lora_id)

    async def remove_lora(self, lora_id: int) -> bool:
        return await self._between_steps(self._engine.remove_lora, lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        return await self._between_steps(self._engine.pin_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return await self._between_steps(self._engine.list_loras)

    async def hand_over_preregistered(self) -> dict[str, Adapter]:
        return await self._between_steps(self._loras.hand_over_preregistered)

    def pacing(self) -> AbstractContextManager[None]:
        """Have the `paced` loops in this block make way for steps, as a load's do."""
        return getattr(self._loras.cache, "pacing", nullcontext)()  # A plug-in's may have none.

    async def reset_prefix_cache(self) -> bool:
        return await self._between_steps(self._engine.reset_prefix_cache)

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Any:
        """A copy of a tokenizer. An adapter that is not loaded is read on the caller's thread."""
        return self._engine.get_tokenizer(lora_request)

    def get_num_unfinished_requests(self) -> int:
        return self._engine.get_num_unfinished_requests() if self.is_running else 0

    def observe(self, observer: Observer) -> None:
        self._engine.observer = observer

    def stats(self) -> EngineStats:
        return self._engine.stats()

    async def audit(self) -> None:
        """Run `LLMEngine.audit`, once every earlier call has taken effect."""
        await self._between_steps(self._engine.audit)

    async def check_health(self) -> None:
        if not self.is_running:
            raise self.dead_error

    @property
    def is_running(self) -> bool:
        return self._steps.is_running

    @property
    def busy_seconds(self) -> float:
        """How long the current step has taken so far, or 0 if the engine is idle."""
        since = self._steps.busy_since
        return 0 if since is None else time.monotonic() - since

    is_stopped = errored = property(lambda self: not self.is_running)

    @property
    def dead_error(self) -> EngineDeadError:
        return self._steps.dead_error()

    def shutdown(self, timeout: float | None = None) -> None:
        """Wait for the current step, and stop. Unfinished requests raise `EngineDeadError`."""
        _stop(self._steps, timeout)

    async def _between_steps[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._steps.call(partial(function, *arguments)))


def _stop(steps: StepLoop, timeout: float | None) -> None:
    """Stop the step loop and wait for it: Python must not exit while its thread is inside torch."""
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
