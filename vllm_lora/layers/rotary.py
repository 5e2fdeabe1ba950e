"""Rotary position embedding and its scalings: linear, dynamic, Llama 3, YaRN and LongRoPE."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vllm_lora import checks
from vllm_lora.layers.attention import head_size_of
from vllm_lora.layers.batch import in_torch

_TYPES = "default", "linear", "dynamic", "llama3", "yarn", "longrope"


class Rotary(nn.Module):
    """RoPE angles for whole heads or, if `partial`, the first `partial_rotary_factor` of each."""

    _frequencies: Tensor

    def __init__(self, config: Any, *, partial: bool = False) -> None:
        super().__init__()
        rope = _settings(config)
        self.scaling: str = rope["rope_type"]
        if rope["partial_rotary_factor"] != 1 and not partial:
            checks.unsupported("partial_rotary_factor", "This architecture rotates whole heads.")
        size = int(head_size_of(config) * rope["partial_rotary_factor"])
        if size % 2 or not 0 < size <= head_size_of(config):
            name = "The head size times partial_rotary_factor"
            checks.invalid(name, size, "even, above 0 and at most the head size")
        # The order of operations is transformers', so that large angles round alike.
        periods = rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        frequencies, self._gain = 1.0 / periods, 1.0
        if rope["rope_type"] == "linear":
            frequencies = frequencies / rope["factor"]
        elif rope["rope_type"] == "llama3":
            frequencies = _interpolate(frequencies, rope, _llama3_ramp(frequencies, rope))
        elif rope["rope_type"] == "yarn":
            frequencies = _interpolate(frequencies, rope, _yarn_ramp(size, rope))
            self._gain = _yarn_gain(rope)
        elif rope["rope_type"] == "longrope":
            frequencies = 1.0 / (_short_factors(size, rope) * periods)
            self._gain = _longrope_gain(rope)
        self.register_buffer("_frequencies", frequencies)
        self.context_length = _context_length(rope, config.max_position_embeddings)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """The cosines, then the sines, of each position's angles: [T, rotated size]."""
        return in_torch(self._cos_sin, positions, width=2 * self._frequencies.numel())

    def _cos_sin(self, positions: Tensor) -> Tensor:
        angles = positions[:, None].float() * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self._gain


def _context_length(rope: dict[str, Any], trained: int) -> int:
    """The longest context that is served. Dynamic scaling and LongRoPE extend nothing: past the
    original length their frequencies follow the length so far, so chunking would change results."""
    if rope["rope_type"] == "linear":
        return int(trained * rope["factor"])
    if rope["rope_type"] == "yarn":
        return max(trained, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if rope["rope_type"] == "longrope":
        return min(trained, rope["original_max_position_embeddings"])
    return trained


def _settings(config: Any) -> dict[str, Any]:
    # transformers 5 has rope_parameters; 4 has rope_scaling, and the rest in the config itself.
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if any(isinstance(value, dict) for value in given.values()):
        checks.unsupported("rope_parameters for each layer type", "All layers must share one set.")
    partial = getattr(config, "partial_rotary_factor", None)
    rope = {
        "rope_theta": getattr(config, "rope_theta", None),
        "rope_type": given.get("type", "default"),
        "partial_rotary_factor": 1 if partial is None else partial,
        "original_max_position_embeddings": config.max_position_embeddings,
    } | {key: value for key, value in given.items() if value is not None}
    if original := getattr(config, "original_max_position_embeddings", None):
        rope["original_max_position_embeddings"] = original  # It prevails, as in transformers.
    checks.choice("rope_type", rope["rope_type"], _TYPES)
    checks.positive("rope_theta", rope["rope_theta"])
    rope.setdefault(
        "factor", config.max_position_embeddings / rope["original_max_position_embeddings"]
    )
    return rope


def _interpolate(frequencies: Tensor, rope: dict[str, Any], ramp: Tensor) -> Tensor:
    """Blend each frequency with its interpolated form, whose weight is `ramp`."""
    return ramp * frequencies / rope["factor"] + (1 - ramp) * frequencies


def _llama3_ramp(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return ((high - turns) / (high - low)).clamp(0, 1)


def _yarn_ramp(size: int, rope: dict[str, Any]) -> Tensor:
    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return size / 2 * math.log(period, rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


def _short_factors(size: int, rope: dict[str, Any]) -> Tensor:
    factors = checks.items("short_factor", rope.get("short_factor"))
    if len(factors) != size // 2:
        checks.invalid("short_factor", factors, f"{size // 2} numbers")
    return torch.tensor(factors, dtype=torch.float32)


def _longrope_gain(rope: dict[str, Any]) -> float:
    stretch = math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"])
    return rope.get("attention_factor", math.sqrt(1 + stretch))
