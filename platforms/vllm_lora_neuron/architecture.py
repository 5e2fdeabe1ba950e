"""The SDK class that serves a model. Each class reads only some of config.json, and would compute
another model if one of the other settings were in force, so those are refused here."""

import json
from typing import Any, NamedTuple

from vllm_lora import checks
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.models import Attention, Rotary
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.llama import LlamaForCausalLM
from vllm_lora.models.mistral import MistralForCausalLM
from vllm_lora.models.qwen2 import Qwen2ForCausalLM
from vllm_lora.models.qwen3 import Qwen3ForCausalLM
from vllm_lora_neuron.sdk import NXDI, TNX, nxdi_version
from vllm_lora_neuron.settings import Settings

_WINDOW, _BIASES, _HEAD_SIZE = "sliding_window", "biased projections", "head_dim"
_ACTIVATION, _LLAMA3_ROPE, _OTHER_ROPE = "hidden_act", "llama3 rope_scaling", "rope_scaling"
_ALL = {_WINDOW, _BIASES, _HEAD_SIZE, _ACTIVATION, _LLAMA3_ROPE, _OTHER_ROPE}
# For each architecture: its family in the SDK, and the settings that this family computes.
_FAMILIES: dict[str, dict[type[CausalLM], tuple[str, set[str]]]] = {
    NXDI: {
        LlamaForCausalLM: ("Llama", _ALL),
        MistralForCausalLM: ("Llama", _ALL),  # NxDI's own Mistral gives its MLP no adapter ids.
        Qwen2ForCausalLM: ("Qwen2", {_BIASES, _ACTIVATION}),
        Qwen3ForCausalLM: ("Qwen3", {_HEAD_SIZE, _ACTIVATION}),
    },
    TNX: {
        LlamaForCausalLM: ("Llama", {_LLAMA3_ROPE}),
        MistralForCausalLM: ("Mistral", set()),  # Its window is one token too wide in a prompt.
    },
}
# Keys that say nothing more about these models, but could mislead the SDK.
_STRAY_KEYS = "_name_or_path", "auto_map", "attention_chunk_size", "layer_types"


class Architecture(NamedTuple):
    info: ModelInfo
    model: CausalLM  # Its layers, with no weights.
    family: str
    hf_settings: dict[str, Any]  # What config.json must say for the SDK.


def describe(info: ModelInfo, settings: Settings, max_model_len: int) -> Architecture:
    families, name = _FAMILIES[settings.framework], info.files.name
    if info.model_class not in families:
        served = ", ".join(model_class.__name__ for model_class in families)
        cause = f"{settings.framework} is not used for {info.model_class.__name__}, only {served}"
        raise info.files.error(f"{cause}. Use device='cuda' or 'cpu'")
    family, computed = families[info.model_class]
    model, config = info.build(), info.hf_config
    layers = list(model.layers_of(Attention).values())
    # A window that no sequence can outgrow is no window.
    windows = {a.window if a.window and a.window < max_model_len else None for a in layers}
    [scaling] = (rotary.scaling for rotary in model.layers_of(Rotary).values())
    in_force = {
        _WINDOW: windows != {None},
        _BIASES: any(spec.has_bias for spec in model.module_specs().values()),
        _HEAD_SIZE: layers[0].q_size != config.hidden_size,
        _ACTIVATION: config.hidden_act not in ("silu", "swish"),
        _LLAMA3_ROPE: scaling == "llama3",
        _OTHER_ROPE: scaling not in ("default", "llama3"),
    }
    if len(windows) > 1 or settings.draft:  # A draft's rejected tokens would spoil a window's ring.
        computed = computed - {_WINDOW}
    for setting in (s for s, is_set in in_force.items() if is_set and s not in computed):
        advice = "Use device='cuda' or 'cpu'."
        if setting == _WINDOW:
            advice = f"Set max_model_len to {min(filter(None, windows))} or less."
        checks.unsupported(f"On {settings.framework}, the {setting} of {name!r}", advice)
    cores, kv_heads = settings.num_cores, layers[0].num_kv_heads
    is_grouped = layers[0].kv_size < layers[0].q_size
    # NxDI would give each head its own keys and values, and then fails to shard them.
    if settings.framework == NXDI and is_grouped and kv_heads % cores and cores % kv_heads:
        wanted = f"a divisor or a multiple of the {kv_heads} key and value heads of {name!r}"
        checks.invalid("tensor_parallel_size", cores, wanted)

    hf_settings = json.loads(config.to_json_string(use_diff=False))
    hf_settings["pad_token_id"] = 0  # The SDK pads prompts with it, and some configs say -1.
    for key in _STRAY_KEYS:
        hf_settings.pop(key, None)
    hf_settings |= {"sliding_window": windows.pop(), "head_dim": layers[0].head_size}
    return Architecture(info, model, family, hf_settings)


def check_for_lora(architecture: Architecture, num_cores: int) -> None:
    config = architecture.info.hf_config
    has_biases = any(spec.has_bias for spec in architecture.model.module_specs().values())
    if nxdi_version() < (0, 8) and (architecture.family != "Llama" or has_biases):
        what = "LoRA on a Qwen model, or on one with biased projections,"
        checks.unsupported(
            f"In {NXDI} 0.7, {what}", "Upgrade it to 0.8, or on Trn2 and Trn3 to any later release."
        )
    # Otherwise NxDI pads the model's heads, but not the adapters' to match.
    if config.num_attention_heads % num_cores:
        wanted = f"a divisor of the model's {config.num_attention_heads} attention heads, for LoRA"
        checks.invalid("tensor_parallel_size", num_cores, wanted)


def check_targets(architecture: Architecture, targets: list[str], settings: Settings) -> None:
    """Refuse shardings under which NxDI's LoRA layers would fail, but only after compiling."""
    cores, width = settings.num_cores, architecture.info.hf_config.intermediate_size
    if width % cores and {"gate_proj", "up_proj", "down_proj"} & set(targets):
        wanted = f"a divisor of the model's intermediate_size ({width}), for LoRA on its MLP"
        checks.invalid("tensor_parallel_size", cores, wanted)
    is_split = cores > 1 and settings.overrides.get("sequence_parallel_enabled")
    if is_split and {"o_proj", "down_proj"} & set(targets):
        name = "override_neuron_config['sequence_parallel_enabled']"
        checks.unsupported(f"{name} with LoRA on o_proj or down_proj", "Set it to False.")
