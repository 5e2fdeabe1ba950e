"""Check everything about a request before it is queued."""

import dataclasses
import logging
import math
import random
import time
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.engine.lora_manager import Lease
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.platforms.interface import RequestChecker
from vllm_lora.request import Adapter, BadWords, Request, SamplingRules
from vllm_lora.sampling_params import BeamSearchParams, SamplingParams, params_of_a_beam
from vllm_lora.step import Capacity

logger = logging.getLogger(__name__)

_MORE_KV = "raise kv_cache_memory_bytes or num_gpu_blocks_override"
_ALLOWED_CANDIDATES = 256  # vLLM makes every allowed token a candidate, and allows no more.
# Lists of tokens that cover this share of the vocabulary are quicker to apply as a whole row.
_DENSE_SHARE = 1 / 32


class _Checked(NamedTuple):
    """What follows from a request's parameters and its vocabulary, whatever its prompt."""

    given: SamplingParams | BeamSearchParams  # Kept so that no other object takes its id.
    rules: SamplingRules
    eos_token_id: int | None
    stop_token_ids: frozenset[int]


class InputProcessor:
    """Tokenises a prompt and checks its parameters. Any thread may use it."""

    def __init__(
        self,
        config: EngineConfig,
        model: ModelInfo,
        capacity: Capacity,
        checker: RequestChecker | None,
    ) -> None:
        self._capacity, self._checker = capacity, checker
        self._max_logprobs = config.sampling.max_logprobs
        self._use_priority = config.scheduler.use_priority
        self._seeds = random.Random(config.model.seed)
        self._listed_eos_ids = _listed_eos_ids(model)
        # A sequence's last token is never fed back, so it takes no room in the cache.
        self._longest_that_fits = capacity.num_blocks * capacity.block_size + 1
        self.max_model_len = model.max_model_len
        note = ", or raise max_model_len" if config.model.max_model_len else ""
        if self._longest_that_fits < model.max_model_len:
            logger.warning(
                "The KV cache limits a sequence to %d of the context's %d tokens; %s for more.",
                self._longest_that_fits,
                model.max_model_len,
                _MORE_KV,
            )
            if config.model.max_model_len is None:
                self.max_model_len, note = self._longest_that_fits, f", or {_MORE_KV}"
        self._prompts = PromptEncoder(model.tokenizer, model.vocab_size, self.max_model_len, note)

    def encoder_for(self, adapter: Adapter | None) -> PromptEncoder:
        if adapter is None:
            return self._prompts
        return self._prompts.with_vocabulary(adapter.tokenizer, adapter.vocab_size)

    def process(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams | BeamSearchParams,
        lease: Lease,
        *,
        arrival_time: float | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        memo: dict[Any, Any] | None = None,
    ) -> Request:
        """A checked request, which shares nothing that the caller can change, or `ValueError`.

        Give the prompts of a call one `memo`, empty at first, to check their parameters only once.
        """
        lora_request, adapter = lease.lora_request, lease.adapter
        arrival_time = time.time() if arrival_time is None else arrival_time
        prompts = self.encoder_for(adapter)
        memo = {} if memo is None else memo
        key = id(params), prompts.tokenizer, prompts.vocab_size
        if key not in memo:
            memo[key] = self._check(params, prompts)
        checked: _Checked = memo[key]
        params, search = checked.rules.params, checked.rules.beam_search
        if not isinstance(tokenization_kwargs, Mapping | None):
            checks.invalid("tokenization_kwargs", tokenization_kwargs, "a dict")
        options = {"truncate_prompt_tokens": params.truncate_prompt_tokens}
        text, token_ids, salt = prompts.encode(prompt, {**options, **(tokenization_kwargs or {})})
        priority = checks.integer("priority", priority)
        penalised = array("q", set(token_ids) if params.repetition_penalty != 1 else ())
        rules = dataclasses.replace(
            checked.rules, num_prompt_tokens=len(token_ids), penalised_token_ids=penalised
        )
        request = Request(
            request_id=request_id,
            prompt=text,
            prompt_token_ids=token_ids,
            rules=rules,
            max_tokens=self._max_tokens(
                len(token_ids), params.max_tokens, search.beam_width if search else 1
            ),
            eos_token_id=checked.eos_token_id,
            stop_token_ids=checked.stop_token_ids,
            tokenizer=prompts.tokenizer if params.detokenize else None,
            lora_request=lora_request,
            lora_id=lease.lora_id,
            adapter=adapter,
            lora_scale=checks.number("lora_scale", lora_request.lora_scale)
            if lora_request
            else 1.0,
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            cache_salt=salt,
            priority=priority if self._use_priority else 0,
            arrival_time=arrival_time,
        )
        if self._checker:
            self._checker.check_request(request)
        return request

    def _check(self, given: SamplingParams | BeamSearchParams, prompts: PromptEncoder) -> _Checked:
        search = None
        if isinstance(given, BeamSearchParams):
            search = dataclasses.replace(given)
            params = self._check_search(search, prompts)
        else:
            params = self._check_params(given, prompts)
        stop_token_ids, eos_token_ids = params.stop_token_ids or [], self._eos_token_ids(prompts)
        active_eos_ids = [] if params.ignore_eos else eos_token_ids
        rules = SamplingRules(
            params=params,
            num_prompt_tokens=0,
            ending_token_ids=array("q", [*eos_token_ids, *stop_token_ids]),
            bad_words=_bad_words(params.bad_words or [], prompts),
            beam_search=search,
            dense_bias=_dense_bias(params, prompts.vocab_size),
        )
        eos_token_id = active_eos_ids[0] if active_eos_ids else None
        return _Checked(given, rules, eos_token_id, frozenset(stop_token_ids + active_eos_ids[1:]))

    def _check_params(self, params: SamplingParams, prompts: PromptEncoder) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            checks.invalid("sampling_params", params, "a vllm_lora.SamplingParams")
        params = params.clone()
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            prompts.check_token_ids(name, list(getattr(params, name) or []))
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            if 0 <= self._max_logprobs < (prompts.vocab_size if count == -1 else count):
                checks.invalid(name, count, f"from 0 to max_logprobs ({self._max_logprobs})")
        if params.stop:
            prompts.require_tokenizer("stop strings")
        return params

    def _check_search(self, search: BeamSearchParams, prompts: PromptEncoder) -> SamplingParams:
        if not self._capacity.searches_beams:
            checks.unsupported("Beam search on this device", "Use device='cuda' or 'cpu'.")
        if search.beam_width > (limit := self._capacity.max_num_seqs):
            checks.invalid("beam_width", search.beam_width, f"at most max_num_seqs ({limit})")
        params = self._check_params(params_of_a_beam(search), prompts)
        # A beam's candidates, which max_logprobs does not limit.
        params.logprobs = 2 * search.beam_width
        if allowed := params.allowed_token_ids:
            params.logprobs = min(len(set(allowed)), max(params.logprobs, _ALLOWED_CANDIDATES))
        return params

    def _eos_token_ids(self, prompts: PromptEncoder) -> list[int]:
        """The end tokens: the request's own first, then the base tokenizer's and the model's."""
        found = dict.fromkeys(
            [prompts.eos_token_id, self._prompts.eos_token_id, *self._listed_eos_ids]
        )
        return [token for token in found if token is not None and 0 <= token < prompts.vocab_size]

    def _max_tokens(self, num_prompt_tokens: int, wanted: int | None, num_beams: int) -> int:
        longest = self._longest_that_fits
        if num_beams > 1 and num_prompt_tokens < longest:
            # At worst, beams share nothing but the prompt's whole blocks.
            size, num_blocks = self._capacity.block_size, self._capacity.num_blocks
            shared = num_prompt_tokens // size if self._capacity.forks_beams else 0
            each = shared + (num_blocks - shared) // num_beams
            longest = max(each * size, num_prompt_tokens) + 1
        room = longest - num_prompt_tokens
        max_tokens = min(wanted or max(room, 1), self.max_model_len - num_prompt_tokens)
        if max_tokens > room:
            beams = f" with beam_width={num_beams}" if num_beams > 1 else ""
            raise VLLMValidationError(
                f"A prompt of {num_prompt_tokens} tokens and {max_tokens} more is too long for the "
                f"KV cache, which fits {longest}{beams}. Ask for fewer, or {_MORE_KV}.",
                parameter="max_tokens",
            )
        return max_tokens


def _bad_words(words: list[str], prompts: PromptEncoder) -> BadWords:
    """The token ids of each bad word, at the start of a text and after a space."""
    spellings = {space + word.lstrip() for word in words for space in ("", " ") if word.strip()}
    spellings |= {word for word in words if not word.strip()}
    encoded = (
        prompts.require_tokenizer("bad_words").encode(spelling, add_special_tokens=False)
        for spelling in spellings
    )
    return BadWords(tuple(prompts.check_token_ids("bad_words", ids)) for ids in encoded if ids)


def _dense_bias(params: SamplingParams, vocab_size: int) -> "array[float] | None":
    """What `allowed_token_ids` and `logit_bias` add to each logit, or None if they are short."""
    allowed, biases = params.allowed_token_ids or [], params.logit_bias or {}
    if len(allowed) + len(biases) < vocab_size * _DENSE_SHARE:
        return None
    dense = array("f", [-math.inf if allowed else 0]) * vocab_size
    for token_id in allowed:
        dense[token_id] = 0
    for token_id, bias in biases.items():
        dense[token_id] += bias
    return dense


def _listed_eos_ids(model: ModelInfo) -> list[int]:
    listed = model.generation_config.get("eos_token_id", model.hf_config.eos_token_id)
    found = listed if isinstance(listed, list) else [listed]
    return [checks.integer("eos_token_id", token) for token in found if token is not None]
