"""The engine's configuration as it applies on Neuron, checked without the SDK or the model."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vllm_lora import checks
from vllm_lora.config import EngineConfig, SpeculativeConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora_neuron.sdk import FRAMEWORK_VARIABLE, NXDI, TNX

_DEFAULT_SLOTS = 8  # Each takes a whole context of KV cache, and its share of every decode.
_TYPES = "float32", "float16", "bfloat16"
# Overrides that would change what a call to the model takes or gives.
_OTHER_PROTOCOLS = re.compile(
    "async_mode|on_cpu|allow_input_truncation|is_block_kv_layout|is_prefix_caching|"
    "chunked_prefill_config|token_generation_batches|fused_spec_config|"
    ".*(eagle|medusa|token_tree).*|"
    "continuous_batching|on_device_generation|output_all_logits|log_softmax_scores"
)
# NxDI applies no adapter inside these kernels, nor to the second copies of modules that the other
# kinds of parallelism make; and a quantised model does not give what PEFT gives.
_BYPASSING_LORA = re.compile(
    "fused_qkv|(qkv|mlp|out_proj|attn_block|attn_tkg)_(.*_)?kernel_enabled|"
    ".*quant.*|(cp|mlp_cp|attention_dp)_degree"
)
_BATCH_KEYS = "tkg_batch_size", "max_batch_size", "kv_cache_batch_size", "spec_batch_size"
_LENGTH_KEYS = "seq_len", "max_length", "max_context_length"
_BUCKET_KEYS = "context_encoding_buckets", "token_generation_buckets"
# Draft settings that only say when speculation is worth it.
_INERT_DRAFT_KEYS = {"max_model_len", "disable_by_batch_size"}


@dataclass(frozen=True)
class Draft:
    model: str
    revision: str | None
    num_tokens: int  # The most tokens that one step gives a sequence.


@dataclass(frozen=True)
class Settings:
    framework: str
    num_slots: int
    num_cores: int
    dtype: str
    draft: Draft | None
    overrides: dict[str, Any]  # Less the keys that the fields above stand for.


def read_settings(config: EngineConfig, framework: str) -> Settings:
    if framework == TNX and (config.lora or config.speculative):
        feature = "LoRA" if config.lora else "Speculative decoding"
        raise VLLMValidationError(
            f"{feature} is not supported with Transformers-NeuronX. Use NxD Inference (NxDI): "
            f"install vllm-lora[neuron] and set {FRAMEWORK_VARIABLE}={NXDI}.",
            parameter=config.speculative.argument if config.speculative else "enable_lora",
        )
    if config.model.dummy_weights:
        checks.unsupported(
            "load_format='dummy' on Neuron", "The SDK reads the model's own weights."
        )
    if config.kernels != "auto":
        checks.unsupported("kernels='reference' on Neuron", "It runs compiled graphs only.")
    overrides = dict(config.neuron_overrides)
    overrides.pop("target_modules", None)  # The adapters decide.
    if overrides.get("torch_dtype") is not None:
        name = str(overrides["torch_dtype"]).removeprefix("torch.")
        overrides["torch_dtype"] = checks.choice(_named("torch_dtype"), name, _TYPES)
    cores, dtype = config.tensor_parallel_size, config.model.dtype
    slots = _either(overrides, "batch_size", "max_num_seqs", config.scheduler.max_num_seqs, None)
    cores = _either(overrides, "tp_degree", "tensor_parallel_size", cores, 1)
    settings = Settings(
        framework=framework,
        num_slots=checks.optional_integer(_named("batch_size"), slots, 1) or _DEFAULT_SLOTS,
        num_cores=checks.integer(_named("tp_degree"), cores, 1),
        dtype=_either(overrides, "torch_dtype", "dtype", dtype, "auto"),
        draft=_draft(config.speculative, cores) if config.speculative else None,
        overrides=overrides,
    )
    _check_overrides(settings, has_lora=config.lora is not None)
    if config.lora and len(config.lora.modules) > (config.lora.max_loras or float("inf")):
        wanted = f"unset, or at least the {len(config.lora.modules)} adapters of lora_modules"
        checks.invalid("max_loras", config.lora.max_loras, f"{wanted}: all stay on the device")
    return settings


def samples_on_host_only(overrides: Mapping[str, Any]) -> bool:
    if "on_device_sampling_config" in overrides:
        return overrides["on_device_sampling_config"] in (None, False)
    setting = os.environ.get("NEURON_ON_DEVICE_SAMPLING_DISABLED", "")
    return setting.strip().lower() in ("1", "true")


@contextmanager
def blaming_overrides(settings: Settings) -> Iterator[None]:
    """Report an SDK config's failed checks, many a bare `assert`, as bad overrides."""
    try:
        yield
    except (AssertionError, TypeError, ValueError) as error:
        if not settings.overrides:
            raise
        message = f"{settings.framework} refused override_neuron_config: {error}"
        raise VLLMValidationError(message, parameter="override_neuron_config") from error


def _either(overrides: dict[str, Any], key: str, argument: str, value: Any, unset: Any) -> Any:
    """Read a setting given as an engine argument or an override, and pop it from `overrides`."""
    own = overrides.pop(key, None)
    if own is not None and value not in (unset, own):
        checks.invalid(_named(key), own, f"left out, or equal to {argument} ({value})")
    return value if own is None else own


def _draft(config: SpeculativeConfig, num_cores: int) -> Draft:
    if config.method != "draft_model":
        checks.unsupported(
            f"The speculative method {config.method!r} on Neuron", "Give a draft model."
        )
    if config.model is None or config.num_tokens is None:
        raise VLLMValidationError(
            "Speculative decoding needs speculative_config={'model': DRAFT, "
            "'num_speculative_tokens': N}, with both keys.",
            parameter=config.argument,
        )
    others = dict(config.other_settings)
    if (cores := others.pop("draft_tensor_parallel_size", num_cores)) != num_cores:
        checks.invalid("draft_tensor_parallel_size", cores, f"unset, or the model's {num_cores}")
    revision = others.pop("revision", None)
    for key in others.keys() - _INERT_DRAFT_KEYS:
        checks.unsupported(f"speculative_config[{key!r}]")
    # NxDI counts the model's own token, and cannot tell a length of 1 from a plain decode.
    return Draft(config.model, revision, max(config.num_tokens, 2))


def _check_overrides(settings: Settings, has_lora: bool) -> None:
    draft = settings.draft
    required = dict.fromkeys(_BATCH_KEYS, (settings.num_slots, "max_num_seqs sets it")) | {
        "ctx_batch_size": (1, "continuous batching needs that"),
        "is_continuous_batching": (True, "the scheduler needs that"),
        "padding_side": ("right", "continuous batching needs that"),
        "enable_fused_speculation": (bool(draft), "speculative_config sets it"),
        "speculation_length": (draft.num_tokens if draft else 0, "speculative_config sets it"),
        "lora_config": (None, "register adapters with lora_modules"),
        "lora_serving_config": (None, "register adapters with lora_modules"),
    }
    for key, value in settings.overrides.items():
        if key in required and value != required[key][0]:
            checks.invalid(_named(key), value, "left out, or {!r}: {}".format(*required[key]))
        if value and _OTHER_PROTOCOLS.fullmatch(key):
            checks.unsupported(_named(key), "Remove the key.")
        is_on = value not in (None, 1) if key.endswith("_degree") else value
        if has_lora and is_on and _BYPASSING_LORA.fullmatch(key):
            checks.unsupported(
                f"{_named(key)} with LoRA", "Adapters would give wrong results under it."
            )
        if key == "quantized_checkpoints_path" and not isinstance(value, str | os.PathLike | None):
            checks.invalid(_named(key), value, "a path")
        if key == "output_logits" and value not in (True, False):
            checks.invalid(_named(key), value, "True or False")
        if key in _LENGTH_KEYS:
            checks.integer(_named(key), value, 2)
        if key in _BUCKET_KEYS and value is not None:
            if not isinstance(value, list) or not value:
                checks.invalid(_named(key), value, "a list of lengths")
            for length in value:
                checks.integer(_named(key), length, 2)
    sampler = settings.overrides.get("on_device_sampling_config")
    if not (sampler in (None, False) or isinstance(sampler, dict) or hasattr(sampler, "dynamic")):
        wanted = "a dict, an OnDeviceSamplingConfig or None"
        checks.invalid(_named("on_device_sampling_config"), sampler, wanted)
    if draft and samples_on_host_only(settings.overrides):
        checks.unsupported("Speculative decoding without on-device sampling", "Leave that enabled.")


def _named(key: str) -> str:
    return f"override_neuron_config[{key!r}]"
