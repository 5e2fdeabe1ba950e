"""The keywords of NxDI's NeuronConfig: our defaults, under the user's overrides."""

import math
from typing import Any

import torch

from vllm_lora import checks
from vllm_lora_neuron.checkpoint import StagedModel
from vllm_lora_neuron.sdk import chip
from vllm_lora_neuron.settings import Settings, samples_on_host_only

_GLOBAL_TOP_K = 256
_LENGTH_STEP = 128  # NxDI tiles a speculating model's KV cache only in whole steps of this.


def length_keywords(settings: Settings, max_model_len: int) -> dict[str, int]:
    """`seq_len` and `max_context_length`. `ValueError` if overrides cut `max_model_len`."""
    # Even a sequence's last step computes all of a draft's tokens.
    spare = settings.draft.num_tokens if settings.draft else 0
    needed, overrides = max_model_len + spare, settings.overrides
    given = {key: overrides.get(key) for key in ("seq_len", "max_length")}
    given["token_generation_buckets"] = max(overrides.get("token_generation_buckets") or [0])
    for key, length in given.items():
        if length and length < needed:
            wanted = f"at most {length - spare}, given override_neuron_config[{key!r}]"
            checks.invalid("max_model_len", max_model_len, wanted)
    seq_len = -(-needed // _LENGTH_STEP) * _LENGTH_STEP if spare else needed
    return {"seq_len": seq_len, "max_context_length": max_model_len}


def neuron_keywords(
    settings: Settings, staged: StagedModel, max_model_len: int, dtype: torch.dtype
) -> dict[str, Any]:
    vocab_size, has_tables = staged.vocabularies[None].stop, len(staged.vocabularies) > 1
    keywords: dict[str, Any] = {
        "tp_degree": settings.num_cores,
        "batch_size": settings.num_slots,
        "ctx_batch_size": 1,
        "is_continuous_batching": True,
        "enable_bucketing": True,
        "padding_side": "right",
        "torch_dtype": dtype,
        # For the host to sample. The graph keeps its sampler, or its tables might need padding.
        "output_logits": True,
        **length_keywords(settings, max_model_len),
        **settings.overrides,
    }
    if staged.window:
        keywords = _fit_window(keywords, staged.window)
    if settings.draft:
        keywords |= {
            "enable_fused_speculation": True,
            "speculation_length": settings.draft.num_tokens,
        }
    if _lacks_sampler(settings, has_tables):
        return keywords | {"on_device_sampling_config": None, "output_logits": False}
    own = keywords.get("on_device_sampling_config", {})
    sampling = {"dynamic": True, "global_topk": min(_GLOBAL_TOP_K, vocab_size)}
    sampling |= own if isinstance(own, dict) else vars(own)
    checks.integer("global_topk", sampling["global_topk"], 1, vocab_size)
    if settings.draft:  # NxDI verifies a draft's tokens greedily.
        sampling |= {"dynamic": False, "do_sample": False}
        keywords["output_logits"] = False
    return keywords | {"on_device_sampling_config": sampling}


def prefill_buckets(keywords: dict[str, Any]) -> list[int]:
    """The widths that prompts are padded to, as NxDI chooses them."""
    longest = keywords["max_context_length"]
    if not keywords["enable_bucketing"]:
        return [longest]
    powers = [2**exponent for exponent in range(7, round(math.log2(longest)))]
    return keywords.get("context_encoding_buckets") or [*powers, longest]


def vocab_multiple(settings: Settings, has_tables: bool) -> int:
    """The multiple to pad the vocabulary to, so that NxDI adds no rows to the head. With no
    sampler, it strips the rows that it added, and then masks as many real ones."""
    return settings.num_cores if _lacks_sampler(settings, has_tables) else 1


def _lacks_sampler(settings: Settings, has_tables: bool) -> bool:
    """Whether to omit the on-device sampler, which would choose among all adapters' tables."""
    return has_tables or samples_on_host_only(settings.overrides)


def _fit_window(keywords: dict[str, Any], window: int) -> dict[str, Any]:
    """Drop prefill buckets below the sliding window: a prefill copies a whole one out of them."""
    buckets = [width for width in prefill_buckets(keywords) if width >= window]
    if not buckets:
        wanted = f"at least the model's sliding_window ({window})"
        checks.invalid("The largest prefill bucket", max(prefill_buckets(keywords)), wanted)
    # The first generation's attention kernel has no window.
    kernel = {} if chip() in ("trn2", "trn3") else {"attn_kernel_enabled": False}
    return kernel | keywords | {"context_encoding_buckets": buckets}
