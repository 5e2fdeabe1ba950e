"""The routes that generate: from a checked body, through the engine, to a response."""

import re
import time
from dataclasses import dataclass, replace
from typing import Any

from starlette.responses import Response

from vllm_lora import checks
from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.inputs.prompts import check_each
from vllm_lora.engine.lora_manager import Lease
from vllm_lora.engine.thread_pools import current_tenant
from vllm_lora.entrypoints.server import sizes
from vllm_lora.entrypoints.server.auth import Tenant
from vllm_lora.entrypoints.server.chat import Templates
from vllm_lora.entrypoints.server.limits import RequestQueue
from vllm_lora.entrypoints.server.metrics import Metrics
from vllm_lora.entrypoints.server.middleware import Call
from vllm_lora.entrypoints.server.protocol.requests import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    Sampling,
)
from vllm_lora.entrypoints.server.protocol.responses import Answer, ChatAnswer, CompletionAnswer
from vllm_lora.entrypoints.server.replies import reply
from vllm_lora.entrypoints.server.served_models import ServedModels
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import Request
from vllm_lora.sampling_params import BeamSearchParams, SamplingParams
from vllm_lora.utils import random_uuid


@dataclass
class Generation:
    """The completion and chat routes."""

    engine: AsyncLLMEngine
    models: ServedModels
    queue: RequestQueue
    metrics: Metrics
    sampling: Sampling
    templates: Templates
    settings: ServerArgs
    has_keys: bool

    def admit(self, call: Call, model: str, num_choices: int) -> Tenant:
        """Give a call its places in the queue. Its work on threads is then its tenant's."""
        adapter = "" if self.models.is_base(model) else model
        tenant = Tenant(call.caller.number if self.has_keys else adapter, call.caller)
        self.queue.admit(call, tenant, num_choices)
        call.held.callback(current_tenant.reset, current_tenant.set(tenant))
        return tenant

    async def complete(self, call: Call, body: CompletionBody) -> Response:
        changes: dict[str, Any] = {}
        if body.echo and body.max_tokens == 0 and not body.use_beam_search:
            changes["max_tokens"] = 1
        if body.echo and body.logprobs is not None:
            if body.use_beam_search:
                checks.unsupported("echo with logprobs", "A beam search does not score its prompt.")
            counts = body.logprobs, body.prompt_logprobs or 0
            changes["prompt_logprobs"] = min(counts) if min(counts) < 0 else max(counts)
        sizes.check_lists(body, len(prompts := _prompts(body.prompt)) * body.n)
        params = call.timed(self.sampling.params, body.model_copy(update=changes), body.logprobs)
        answer = CompletionAnswer(body, self.settings, body.logprobs)
        return await self._answer(call, answer, params, prompts)

    async def chat(self, call: Call, body: ChatBody) -> Response:
        if body.top_logprobs and not body.logprobs:
            checks.invalid("top_logprobs", body.top_logprobs, "unset unless logprobs is true")
        if body.max_completion_tokens is not None:
            body.max_tokens = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
        answer = ChatAnswer(body, self.settings, body.top_logprobs if body.logprobs else None)
        try:
            sizes.check_lists(body, body.n)
            params = call.timed(self.sampling.params, body, answer.num_logprobs)
            return await self._answer(call, answer, params, [body])
        except VLLMValidationError as error:  # Name the field as the client did.
            names = {"logprobs": "top_logprobs"}
            names |= {"max_tokens": "max_completion_tokens"} if body.max_completion_tokens else {}
            if name := names.get(old := error.parameter or ""):
                error.args, error.parameter = (re.sub(rf"^{old}\b", name, str(error)),), name
            raise

    async def _answer(
        self,
        call: Call,
        answer: Answer,
        params: SamplingParams | BeamSearchParams,
        prompts: list[Any],
    ) -> Response:
        body = answer.body
        if body.stream_options is not None and not body.stream:
            checks.unsupported("stream_options", "It needs stream to be true.")
        if body.prompt_logprobs is not None and body.stream:
            checks.unsupported(
                "prompt_logprobs", "A stream has no place for them: leave stream unset."
            )
        await self.engine.check_health()
        arrival_time, num_choices = time.time(), len(prompts) * body.n
        tenant = self.admit(call, body.model, num_choices)
        answer_id = f"{answer.id_prefix}-{call.request_id or body.request_id or random_uuid()}"

        run, max_logprobs = self.engine.run_in_thread, self.settings.max_answer_logprobs
        # For the whole call, since the adapter may have to be read back from its copy.
        model = await call.held.enter_async_context(self.models.use(body.model, call.caller))
        answer.fingerprint = model.fingerprint
        if model.lease.adapter:
            self.metrics.adapter_wanted(model.lease.was_in_memory)
        encoder = self.engine.encoder_for(model.lease.adapter)
        if isinstance(body, ChatBody):
            prompts = [await self.templates.render(body, encoder, tenant, run)]

        def check() -> tuple[list[Request], int]:
            is_global = call.caller.global_priority
            checked = self._check(call, body, params, prompts, model.lease, answer_id, arrival_time)
            requests = [
                replace(one, tenant=tenant, global_priority=is_global, packs_logprobs=True)
                for one in checked
            ]
            requests, size = sizes.check_answer(requests, body, encoder.vocab_size, max_logprobs)
            answer.begin(answer_id, model.name, requests)
            return requests, size

        requests, num_bytes = await self.templates.long_texts.runner(prompts, tenant, run)(
            call.timed, check
        )
        num_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self.queue.admit_prompts(call, tenant, num_tokens, num_bytes)
        outputs = await call.held.enter_async_context(self.engine.running(requests))
        self.metrics.accepted(requests, call.caller)
        outputs.reword = model.reword
        return await reply(answer, outputs, run, self.engine.get_num_unfinished_requests)

    def _check(
        self,
        call: Call,
        body: GenerationBody,
        params: SamplingParams | BeamSearchParams,
        prompts: list[Any],
        lease: Lease,
        answer_id: str,
        arrival_time: float,
    ) -> list[Request]:
        """A checked request for each prompt. It tokenises, so off the event loop."""
        if lease.lora_request:
            scaled = replace(lease.lora_request, lora_scale=body.lora_scale)
            lease = lease._replace(lora_request=scaled)
        elif body.lora_scale != 1:
            checks.invalid("lora_scale", body.lora_scale, "unset when the model is not an adapter")
        salt, tokenization = call.caller.cache_salt(body.cache_salt), _tokenization(body)
        memo: dict[Any, Any] = {}

        def check(prompt: Any) -> Request:
            if call.has_ended:
                raise ConnectionError("The client has left.")
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            return self.engine.process_input(
                f"{answer_id}-{random_uuid()[:16]}",  # For the log. A client may repeat its part.
                {key: prompt, "cache_salt": salt},
                params,
                lease,
                arrival_time=arrival_time,
                tokenization_kwargs=tokenization,
                priority=body.priority,
                memo=memo,
            )

        return check_each(check, prompts)


def _prompts(given: Any) -> list[Any]:
    is_batch = isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
    prompts = given if is_batch else [given]
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        checks.invalid("prompt", given, "text, token ids, or a list of either")
    return prompts


def _tokenization(body: GenerationBody) -> dict[str, Any]:
    options: dict[str, Any] = {"add_special_tokens": body.add_special_tokens}
    if (count := body.truncate_prompt_tokens) is None:
        return options
    if count == 0:
        checks.invalid("truncate_prompt_tokens", count, "at least 1, or -1 for what fits")
    return options | {"truncate_prompt_tokens": count, "truncation_side": body.truncation_side}
