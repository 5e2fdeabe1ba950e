"""Offline inference: give a list of prompts, get a list of outputs."""

import dataclasses
import itertools
import numbers
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from vllm_lora import checks
from vllm_lora.beam_search import BeamSearchOutput
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.engine.inputs.prompts import PromptEncoder, check_each
from vllm_lora.engine.interrupts import deferred_interrupt
from vllm_lora.engine.llm_engine import LLMEngine
from vllm_lora.engine.lora_manager import Lease
from vllm_lora.entrypoints import beams, chat
from vllm_lora.entrypoints.sandbox.renderer import Chat, ChatRenderer
from vllm_lora.exceptions import GenerationError, VLLMValidationError
from vllm_lora.host.openmp import release_team
from vllm_lora.inputs import PromptType
from vllm_lora.lora.request import LoRARequest
from vllm_lora.outputs import RequestOutput
from vllm_lora.request import Request
from vllm_lora.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

Prompts = PromptType | Sequence[PromptType]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None
ProgressBar = bool | Callable[..., Any]


class LLM:
    """One base model and any number of adapters. Keywords are the fields of `EngineArgs`."""

    def __init__(self, model: str, *, chat_template: str | None = None, **engine_args: Any) -> None:
        self._chat_template = chat.load_template(chat_template)
        self.llm_engine = LLMEngine.from_engine_args(EngineArgs(model, **engine_args))
        self._request_ids = map(str, itertools.count())
        self._lock = threading.RLock()  # Calls from several threads take turns.
        self._enqueued: list[str] = []
        self._renderer = ChatRenderer(is_shared=False)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**{f.name: getattr(engine_args, f.name) for f in dataclasses.fields(EngineArgs)})

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt, and return the outputs in the same order.

        `sampling_params`, `lora_request` and `priority` are one value for all, or a list with one
        for each prompt. Bad input raises `ValueError` before anything is queued.
        """
        with self._lock, self._aborting_on_failure() as request_ids:
            with self._checked(
                _as_list(prompts), sampling_params, lora_request, priority, tokenization_kwargs
            ) as requests:
                self._submit(requests, request_ids)
            return self._collect(request_ids, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them, in its adapter's chat template."""
        conversations = checks.items("messages", messages)
        if not conversations or isinstance(conversations[0], Mapping):
            conversations = [conversations]
        template = chat.load_template(chat_template) or self._chat_template
        options = {
            "chat_template": template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        # The template writes any special tokens that belong there.
        tokenization = {"add_special_tokens": False, **(tokenization_kwargs or {})}

        def render(conversation: Any, prompts: PromptEncoder) -> str:
            given = Chat(prompts, conversation, chat_template_content_format, options, template)
            return self._renderer.render(given)

        with self._lock, self._aborting_on_failure() as request_ids:
            with self._checked(
                conversations, sampling_params, lora_request, priority, tokenization, render
            ) as requests:
                self._submit(requests, request_ids)
            return self._collect(request_ids, use_tqdm)

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: ProgressBar = False,
        concurrency_limit: int | None = None,
        priority: Priorities = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt, under its adapter. At most
        `concurrency_limit` prompts are in the engine at a time."""
        if not isinstance(params, BeamSearchParams):
            checks.invalid("params", params, "a vllm_lora.sampling_params.BeamSearchParams")
        limit = checks.optional_integer("concurrency_limit", concurrency_limit, 1)
        params = dataclasses.replace(params, include_stop_str_in_output=True)
        with (
            self._lock,
            self._aborting_on_failure() as request_ids,
            self._checked(
                _as_list(prompts), params, lora_request, priority, is_search=True
            ) as requests,
        ):
            self._submit(requests[:limit], request_ids)
            convert = partial(
                beams.as_offline, requests, self.llm_engine.input_processor.max_model_len
            )
            try:
                return convert(self._collect(request_ids, use_tqdm, requests[len(request_ids) :]))
            except GenerationError as error:
                error.outputs = convert(error.outputs)
                raise

    def enqueue(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        lora_request: Adapters = None,
        priority: Priorities = None,
        use_tqdm: ProgressBar = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Queue prompts for `wait_for_completion`, and return their request ids."""
        with self._lock, self._aborting_on_failure() as request_ids:
            with self._checked(
                _as_list(prompts), sampling_params, lora_request, priority, tokenization_kwargs
            ) as requests:
                self._submit(requests, request_ids)
            self._enqueued += request_ids
            return request_ids

    def wait_for_completion(self, *, use_tqdm: ProgressBar = True) -> list[RequestOutput]:
        """The outputs of everything enqueued, in order."""
        with self._lock, self._aborting_on_failure() as request_ids:
            request_ids[:], self._enqueued = self._enqueued, []
            return self._collect(request_ids, use_tqdm)

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Any:
        return self.llm_engine.get_tokenizer(lora_request)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.llm_engine.default_sampling)

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            return self.llm_engine.reset_prefix_cache()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        with self._lock:
            return self.llm_engine.add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        with self._lock:
            return self.llm_engine.remove_lora(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        with self._lock:
            return self.llm_engine.pin_lora(lora_id)

    def list_loras(self) -> set[int]:
        with self._lock:
            return self.llm_engine.list_loras()

    @contextmanager
    def _checked(
        self,
        prompts: list[Any],
        params: Params | BeamSearchParams,
        adapters: Adapters,
        priorities: Priorities,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        render: Callable[[Any, PromptEncoder], str] | None = None,
        is_search: bool = False,
    ) -> Iterator[list[Request]]:
        """A request for each prompt, with a lease on every adapter during the block."""
        rows = zip(
            prompts,
            _one_each("sampling_params", params, len(prompts)),
            _one_each("lora_request", adapters, len(prompts)),
            _one_each("priority", priorities, len(prompts)),
            strict=True,
        )
        processor, manager = self.llm_engine.input_processor, self.llm_engine.lora_manager
        held: dict[tuple[str, bool], Lease] = {}  # One look at the files serves the whole call.
        leases, memo = ExitStack(), dict[Any, Any]()

        def lease(named: LoRARequest) -> Lease:
            found = manager.look_up(named)
            if (key := (found.path, found.load_inplace)) not in held:
                adapter = manager.resolve(named)
                with deferred_interrupt():
                    held[key] = leases.enter_context(manager.lease(named, adapter))
            return Lease(named, held[key].adapter, found.lora_int_id)

        def check(prompt: Any, params: Any, named: LoRARequest | None, priority: Any) -> Request:
            if isinstance(params, BeamSearchParams) and not is_search:
                checks.unsupported("BeamSearchParams as sampling_params", "Call beam_search().")
            own = Lease() if named is None else lease(named)
            request = processor.process(
                next(self._request_ids),
                render(prompt, processor.encoder_for(own.adapter)) if render else prompt,
                self.get_default_sampling_params() if params is None else params,
                own,
                tokenization_kwargs=tokenization_kwargs,
                priority=priority or 0,
                memo=memo,
            )
            request.rules.params.output_kind = RequestOutputKind.FINAL_ONLY
            return request

        try:
            yield check_each(lambda row: check(*row), list(rows))
        finally:
            with deferred_interrupt():
                leases.close()

    @contextmanager
    def _aborting_on_failure(self) -> Iterator[list[str]]:
        """Abort the requests whose ids are added to the yielded list, if the block raises."""
        request_ids: list[str] = []
        try:
            yield request_ids
        except BaseException:
            self.llm_engine.abort_request(request_ids)
            raise

    def _submit(self, requests: list[Request], request_ids: list[str]) -> None:
        with deferred_interrupt():
            for request in requests:
                self.llm_engine.submit(request)
                request_ids.append(request.request_id)

    def _collect(
        self, request_ids: list[str], use_tqdm: ProgressBar, held_back: Sequence[Request] = ()
    ) -> list[RequestOutput]:
        """Step until these requests end. One of `held_back` is submitted whenever one does."""
        request_ids += [request.request_id for request in held_back]
        finished = self._step_until_finished(set(request_ids), use_tqdm, iter(held_back))
        outputs = [finished[request_id] for request_id in request_ids if request_id in finished]
        failures = [
            (index, sample.stop_reason)
            for index, output in enumerate(outputs)
            for sample in output.outputs
            if sample.finish_reason == "error"
        ]
        if failures:
            index, cause = failures[0]
            raise GenerationError(
                f"{len(dict(failures))} of {len(outputs)} prompts failed; all results are in this "
                f"error's `outputs`. Prompt {index}: {cause}",
                outputs,
            )
        return outputs

    def _step_until_finished(
        self, own: set[str], use_tqdm: ProgressBar, held_back: Iterator[Request]
    ) -> dict[str, RequestOutput]:
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        bar = make_bar(total=len(own), desc="Processed prompts") if use_tqdm else None
        finished: dict[str, RequestOutput] = {}
        others: list[RequestOutput] = []  # Enqueued, or added to the engine by hand.
        try:
            while len(finished) < len(own) and self.llm_engine.has_unfinished_requests():
                for output in self.llm_engine.step():
                    if output.request_id not in own:
                        others.append(output)
                        continue
                    finished[output.request_id] = output
                    if request := next(held_back, None):
                        self.llm_engine.submit(request)
                    if bar is not None:
                        bar.update(1)
        finally:
            self.llm_engine.put_back(others)
            release_team()  # The next call may come from another thread.
            if bar is not None:
                bar.close()
        return finished


def _as_list(prompts: Any) -> list[Any]:
    prompts = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
    return [prompts] if prompts and isinstance(prompts[0], numbers.Integral) else prompts


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise VLLMValidationError(
            f"{name} has length {len(value)}, but there are {count} prompts. Give one value for "
            "all, or a list with one for each prompt.",
            parameter=name,
        )
    return value
