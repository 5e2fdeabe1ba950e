"""`LLMEngine`: requests in, outputs out, one step at a time."""

import copy
import itertools
import logging
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.core.residency import Residency
from vllm_lora.core.scheduler import Scheduler
from vllm_lora.core.sequence import Sequence
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.engine.inputs.defaults import default_sampling
from vllm_lora.engine.inputs.processor import InputProcessor
from vllm_lora.engine.interrupts import Deferral, deferred_interrupt
from vllm_lora.engine.lora_manager import Lease, LoRAManager
from vllm_lora.engine.observer import EngineStats, Observer, State
from vllm_lora.engine.outputs.beam_state import BeamState
from vllm_lora.engine.outputs.request_state import RequestState
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.host.imports import quick_imports
from vllm_lora.host.memory import return_freed_memory
from vllm_lora.host.openmp import release_team
from vllm_lora.inputs import PromptType
from vllm_lora.lora.request import LoRARequest
from vllm_lora.model_loader.info import ModelInfo, describe_model
from vllm_lora.outputs import RequestOutput
from vllm_lora.platforms.interface import Auditable, HealthChecker, RequestChecker
from vllm_lora.platforms.registry import select_platform
from vllm_lora.request import Request
from vllm_lora.sampling_params import BeamSearchParams, SamplingParams
from vllm_lora.step import StepResult

logger = logging.getLogger(__name__)

_NOT_RECORDED = "Its output could not be recorded: {!r}"


class LLMEngine:
    """The synchronous engine: add requests, then call `step`. Use it from one thread at a time."""

    def __init__(self, config: EngineConfig) -> None:
        with quick_imports():
            platform, config = select_platform(config)
            model = describe_model(config.model)
        self.model_info = model
        self.default_sampling = default_sampling(config.sampling, model.generation_config)
        resolver = platform.build_resolver(config, model) if config.lora else None
        self._worker = platform.build_worker(config, model, resolver)
        self.close = weakref.finalize(self, self._worker.close)
        try:
            self._start(config, model, resolver)
        except BaseException:  # A traceback that is kept would keep the worker's processes too.
            self.close()
            raise

    def _start(self, config: EngineConfig, model: ModelInfo, resolver: Any) -> None:
        self.capacity = self._worker.load()
        if self.capacity.prompt_lookup and not self.capacity.mixes_prefill_and_decode:
            checks.unsupported("speculative_config", "This device decodes one token in a step.")
        self._prefix_caching = config.cache.prefix_caching
        self._residency = Residency(self.capacity, self._worker)
        self._scheduler = Scheduler(self.capacity, self._residency, self._prefix_caching)
        self.lora_manager = LoRAManager(config.lora, resolver, self._residency, self.capacity)
        checker = self._worker if isinstance(self._worker, RequestChecker) else None
        self.input_processor = InputProcessor(config, model, self.capacity, checker)
        for lora_request in self.lora_manager.preregistered.values():
            self._add_lora(lora_request)
        self.observer: Observer | None = None
        self._requests: dict[str, State] = {}
        self._sequences: dict[int, Sequence] = {}  # The unfinished ones, by id.
        self._sequence_ids = itertools.count()
        self._outbox: list[RequestOutput] = []  # Outlives an interrupted `step`.
        self._lent_tokenizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        return_freed_memory()
        release_team()  # Steps may run on another thread.

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLMEngine":
        return cls(engine_args.create_engine_config())

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | BeamSearchParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> str:
        """Check a request and its adapter, and queue it. Bad input raises `ValueError`."""
        if not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string, got {type(request_id).__name__}.")
        manager, lease = self.lora_manager, Lease()
        if lora_request is not None:  # It is held from `submit` on: nothing evicts it before.
            lora_id = manager.look_up(lora_request).lora_int_id
            lease = Lease(lora_request, manager.resolve(lora_request), lora_id)
        request = self.input_processor.process(
            request_id,
            prompt,
            params,
            lease,
            arrival_time=arrival_time,
            tokenization_kwargs=tokenization_kwargs,
            priority=priority,
        )
        self.submit(request)
        return request_id

    def submit(self, request: Request) -> None:
        """Queue a request that `input_processor` has checked."""
        if request.request_id in self._requests:
            raise id_in_use(request.request_id)
        state = (BeamState if request.rules.beam_search else RequestState)(
            request, self._sequence_ids
        )
        with deferred_interrupt():
            self.lora_manager.acquire(request)
            self._requests[request.request_id] = state
            self._sequences.update((s.sequence_id, s) for s in state.sequences)
            self._scheduler.add(state.live_sequences())

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests, with no further output. Unknown ids are ignored."""
        aborted = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        with deferred_interrupt():
            for known_id in aborted & self._requests.keys():
                self._retire(self._requests[known_id])
                self._forget(self._requests[known_id])
            self._outbox = [out for out in self._outbox if out.request_id not in aborted]

    def cut_short(self, request_ids: Iterable[str]) -> list[RequestOutput]:
        """Abort requests, and return a last output for each."""
        for state in filter(None, map(self._requests.get, request_ids)):
            state.break_off("abort")
            self._retire(state)
            self._report(state, time.time())
        outputs, self._outbox = self._outbox, []
        return outputs

    def step(self) -> list[RequestOutput]:
        """Run one batch and return the outputs of the requests that advanced.

        After an exception or Ctrl-C, the next call carries on.
        """
        if self._requests:
            with deferred_interrupt() as deferral:
                try:
                    self._run_step(deferral)
                except BaseException:
                    self._start_over()
                    raise
        outputs, self._outbox = self._outbox, []
        return outputs

    def check_health(self) -> None:
        """Raise `EngineDeadError` if a rank has died."""
        if isinstance(self._worker, HealthChecker):
            self._worker.check_health()

    def put_back(self, outputs: list[RequestOutput]) -> None:
        """Have the next `step` return these outputs again, for the caller who wants them."""
        self._outbox[:0] = outputs

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests or self._outbox)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests) + sum(output.finished for output in self._outbox)

    def stats(self) -> EngineStats:
        """The queues and the memory in use. Any thread may call it, also during a step."""
        scheduler = self._scheduler
        sequences = scheduler.running
        running = {sequence.request for sequence in sequences}
        return EngineStats(
            running=running,
            waiting={state.request for state in self._requests.copy().values()} - running,
            num_running_sequences=len(sequences),
            num_waiting_sequences=max(len(self._sequences) - len(sequences), 0),
            num_used_blocks=self.capacity.num_blocks - scheduler.kv.pool.num_free,
            num_preemptions=scheduler.num_preemptions,
            num_resident_adapters=len(self._residency.digests()),
            num_cached_adapters=getattr(self.lora_manager.cache, "num_adapters", 0),
            num_leases=self.lora_manager.num_leases,
        )

    def audit(self) -> None:
        """Raise `AssertionError` if a KV block, a sequence or an adapter is lost or leaked."""
        states = self._requests.values()
        live = {sequence for state in states for sequence in state.live_sequences()}
        assert live == set(self._sequences.values())
        self._scheduler.audit(live)
        self.lora_manager.audit(state.request for state in states)
        for holder in self._worker, self.lora_manager.cache:
            if isinstance(holder, Auditable):
                holder.audit(self._residency.digests())

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Any:
        """A copy of the adapter's own tokenizer if it has one, or else of the base model's."""
        adapter = None
        if lora_request is not None and self.lora_manager.is_enabled:
            adapter = self.lora_manager.resolve(lora_request)
        tokenizer = self.input_processor.encoder_for(adapter).require_tokenizer("get_tokenizer()")
        if (lent := self._lent_tokenizers.get(tokenizer)) is None:
            lent = self._lent_tokenizers.setdefault(tokenizer, copy.deepcopy(tokenizer))
        return lent

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Check an adapter and bring it into host memory, ahead of its requests. Returns False if
        pins and waiting requests leave it no room there for now."""
        self.lora_manager.refuse_if_fixed("add_lora")
        return self._add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        """Forget an id and its pin; returns whether it was known. Its requests still finish."""
        self.lora_manager.refuse_if_fixed("remove_lora")
        with deferred_interrupt():
            return self.lora_manager.remove(checks.integer("lora_id", lora_id))

    def pin_lora(self, lora_id: int) -> bool:
        """Keep a loaded adapter on the device until it is removed."""
        self.lora_manager.refuse_if_fixed("pin_lora")
        with deferred_interrupt():
            self.lora_manager.pin(checks.integer("lora_id", lora_id))
        return True

    def list_loras(self) -> set[int]:
        """The ids, added or used by requests, whose adapters are in device or host memory."""
        return self.lora_manager.loaded_ids()

    def reset_prefix_cache(self) -> bool:
        self._scheduler.kv.pool.forget_keys()
        return True

    def _add_lora(self, lora_request: LoRARequest) -> bool:
        manager = self.lora_manager
        lora_id, adapter = manager.look_up(lora_request).lora_int_id, manager.resolve(lora_request)
        with deferred_interrupt():
            manager.add(lora_id, adapter)
        if manager.cache is not None:
            manager.cache.fetch(adapter)
        return manager.is_loaded(lora_id)

    def _run_step(self, deferral: Deferral) -> None:
        step, now = self._scheduler.schedule(), time.time()
        for scheduled in step.sequences:
            metrics = self._state_of(self._sequences[scheduled.sequence_id]).metrics
            metrics.first_scheduled_time = metrics.first_scheduled_time or now
        try:
            deferral.is_breakable, began = True, time.monotonic()
            result, now = self._worker.execute(step), time.time()
        finally:
            deferral.is_breakable = False
        self._scheduler.prompt_chunks.record(step, time.monotonic() - began)
        if self.observer:
            self.observer.stepped(step, result)
        touched = {self._record(s.sequence_id, result, now): None for s in step.sequences}
        touched |= dict.fromkeys(self._settle_adapters(result))
        for state in filter(None, touched):
            if isinstance(state, BeamState) and state.is_scored:
                self._extend_beams(state, now)
            self._report(state, now)

    def _record(self, sequence_id: int, result: StepResult, now: float) -> State | None:
        sequence, news = self._sequences.get(sequence_id), result.sequences.get(sequence_id)
        if sequence is None or news is None:  # Ended by a sibling's error, or mid-prompt.
            return None
        state = self._state_of(sequence)
        if news.error:
            self._fail(state, news.error)
            return state
        try:
            if state.record(sequence, news, now):
                self._end(sequence)
        except Exception as error:  # A tokenizer's fault, say: it concerns this request only.
            self._fail(state, _NOT_RECORDED.format(error))
        return state

    def _extend_beams(self, state: BeamState, now: float) -> None:
        try:
            choices = state.choose(now)
        except Exception as error:
            self._fail(state, _NOT_RECORDED.format(error))
            return
        if choices:
            self._scheduler.kv.branch(state.sequences, choices)
        else:
            self._retire(state)

    def _settle_adapters(self, result: StepResult) -> list[State]:
        """Record the adapter loads that ended, and return the requests that failed with one."""
        for digest in result.ready_adapters:
            seconds = self._residency.mark_ready(digest)
            if self.observer and seconds is not None:
                self.observer.adapter_arrived(seconds)
        failed = []
        for adapter, cause in result.failed_adapters.items():
            # Requests for the same content in another folder get a load of their own.
            for state in self._requests.values():
                if state.request.adapter == adapter:
                    self._fail(state, cause)
                    failed.append(state)
            self.lora_manager.fail(adapter, cause)
        return failed

    def _report(self, state: State, now: float) -> None:
        if self.observer:
            self.observer.advanced(state)
        if output := state.take_output(now):
            self._outbox.append(output)
            if output.finished:
                self._forget(state)

    def _forget(self, state: State) -> None:
        del self._requests[state.request.request_id]
        self.lora_manager.release(state.request)
        if self.observer:
            self.observer.ended(state)

    def _fail(self, state: State, cause: str) -> None:
        logger.error("Request %r failed. %s", state.request.request_id, cause)
        state.break_off("error", cause)
        self._retire(state)

    def _retire(self, state: State) -> None:
        for sequence in state.sequences:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.sequence_id, None)
        self._scheduler.remove(sequence)

    def _start_over(self) -> None:
        """Requeue every request after a step that broke off, which leaves the KV cache unknown."""
        self._residency.clear()
        self.lora_manager.load_pins()
        self._scheduler = Scheduler(self.capacity, self._residency, self._prefix_caching)
        for state in list(self._requests.values()):
            self._report(state, time.time())
            if live := state.live_sequences():
                self._scheduler.add(live)

    def _state_of(self, sequence: Sequence) -> State:
        return self._requests[sequence.request.request_id]


def id_in_use(request_id: str) -> VLLMValidationError:
    message = f"Request id {request_id!r} is in use by an unfinished request."
    return VLLMValidationError(message, parameter="request_id")
