"""adapter_config.json: which modules are adapted, at what rank and scale, as PEFT reads it."""

import math
from collections.abc import Mapping
from typing import Any

import regex

from vllm_lora import checks

_READ = {
    "peft_type",
    "task_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "init_lora_weights",
    "bias",
}
# Information, training settings, or inert unless a refused key switches them on.
_IGNORED = {
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "peft_version",
    "fan_in_fan_out",
    "lora_dropout",
    "inference_mode",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "loftq_config",
    "merge_weights",
    "ensure_weight_tying",
}
_FEATURE_NAMES = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "alora_invocation_tokens": "aLoRA",
    "trainable_token_indices": "trainable tokens",
}
# Initialisations that leave the base weights alone.
_PLAIN_INITS = {"gaussian", "eva", "orthogonal", "mica"}
_REGEX_TIMEOUT_SECONDS = 1.0


class PeftConfig:
    """Raises `ValueError` for anything but plain LoRA."""

    def __init__(self, settings: Mapping[str, Any], default_targets: tuple[str, ...]) -> None:
        _refuse_other_features(settings)
        self.base_model = settings.get("base_model_name_or_path")
        self._rank = checks.integer("r", settings.get("r", 8), 1)
        self._alpha = checks.number("lora_alpha", settings.get("lora_alpha", 8))
        self._rslora = settings.get("use_rslora") or False
        if self._rslora not in (True, False):
            checks.reject("use_rslora", self._rslora, "true or false")
        self._rank_pattern = {
            key: checks.integer("rank_pattern", rank, 1)
            for key, rank in _mapping("rank_pattern", settings).items()
        }
        self._alpha_pattern = {
            key: checks.number("alpha_pattern", alpha)
            for key, alpha in _mapping("alpha_pattern", settings).items()
        }
        self._targets = _names("target_modules", settings) or list(default_targets)
        self._excluded = _names("exclude_modules", settings)
        layers = settings.get("layers_to_transform")
        layers = [] if layers is None else layers if isinstance(layers, list) else [layers]
        self._layers = {checks.integer("layers_to_transform", layer) for layer in layers}
        stacks = _names("layers_pattern", settings) or ["[^.]*"]
        self._stacks = [stacks] if isinstance(stacks, str) else stacks

    def targets(self, module: str, is_inner_linear: bool = True) -> bool:
        if _is_named(self._excluded, module):
            return False
        if isinstance(self._targets, str):
            is_shorthand = self._targets.lower() == "all-linear"
            return is_inner_linear if is_shorthand else _is_named(self._targets, module)
        if module in self._targets:  # A full name bypasses the layer filter.
            return True
        return _is_named(self._targets, module) and (
            not self._layers or self._layer_of(module) in self._layers
        )

    def rank(self, module: str) -> int:
        return _first_match(self._rank_pattern, module, self._rank)

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self._alpha_pattern, module, self._alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self._rslora else rank)

    def _layer_of(self, module: str) -> int | None:
        for stack in self._stacks:
            if found := _match(rf"(?:.*?\.)??{stack}\.(?P<layer>\d+)\..*", module):
                return int(found["layer"]) if found["layer"] else None
        return None


def _refuse_other_features(settings: Mapping[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise ValueError(f"peft_type is {settings.get('peft_type')!r}; only 'LORA' is supported")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise ValueError(f"task_type is {settings['task_type']!r}; only 'CAUSAL_LM' is supported")
    if settings.get("bias") not in (None, "none"):
        raise ValueError(f"trained biases (bias={settings['bias']!r}) are not supported")
    init = settings.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _PLAIN_INITS:
        raise ValueError(
            f"init_lora_weights={init!r} is not supported, as it may change the base weights. "
            "Save a plain adapter with PEFT's path_initial_model_for_weight_conversion"
        )
    # A new PEFT variant arrives as a new key, so any key that is switched on counts.
    for key, value in settings.items():
        if value and key not in _READ and key not in _IGNORED:
            feature = f"{_FEATURE_NAMES[key]} ({key})" if key in _FEATURE_NAMES else repr(key)
            raise ValueError(
                f"adapter_config.json sets {feature}, which is not supported. Merge this adapter "
                "into its base model with PEFT, and serve the result as the model. If the key is "
                "only a note, delete it"
            )


def _mapping(key: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    value = settings.get(key) or {}
    if not isinstance(value, Mapping):
        checks.reject(key, value, "an object")
    return value


def _names(key: str, settings: Mapping[str, Any]) -> str | list[str]:
    """A regular expression, or a list of name endings."""
    value = settings.get(key) or []
    return (
        value if isinstance(value, str) else [checks.text(key, v) for v in checks.items(key, value)]
    )


def _is_named(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return _match(names, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in names)


def _first_match(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    for pattern, value in patterns.items():
        if _match(rf"(.*\.)?({pattern})", module):
            return value
    return patterns.get(module, default)


def _match(pattern: str, module: str) -> Any:
    try:
        return regex.fullmatch(pattern, module, timeout=_REGEX_TIMEOUT_SECONDS)
    except (regex.error, TimeoutError) as error:
        cause = f"adapter_config.json has an unusable regular expression, {pattern!r}: {error}"
        raise ValueError(cause) from error
