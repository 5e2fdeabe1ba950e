"""adapter_config.json: which modules are adapted, and how, as PEFT reads it."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import regex

from vllm_lora import checks
from vllm_lora.lora.peft_format.config_keys import refuse_variants
from vllm_lora.storage.text import read_json_object

# Initialisations that leave the base weights alone, and those whose change we can repeat.
_PLAIN_INITS, _SUBTRACTING_INITS = (
    {"gaussian", "eva", "orthogonal", "mica", "nora"},
    {"pissa", "olora"},
)
# The only names for which PEFT acts on ensure_weight_tying.
_TIED_NAMES = "embed_tokens", "lm_head"
_REGEX_TIMEOUT_SECONDS = 1.0
CONVERT = "Save a plain adapter with PEFT's path_initial_model_for_weight_conversion"


def read_settings(path: Path) -> dict[str, Any]:
    """Read adapter_config.json. Another method, or a feature not served, raises `ValueError`."""
    settings = read_json_object(path)
    _refuse_other_features(settings)
    return settings


class PeftConfig:
    """A checked `LoraConfig`. If it was made on a bare backbone, patterns may lack
    `lost_prefix`."""

    def __init__(
        self, settings: Mapping[str, Any], default_targets: tuple[str, ...], lost_prefix: str = ""
    ) -> None:
        self.base_model, self._lost_prefix = settings.get("base_model_name_or_path"), lost_prefix
        self._rank = checks.integer("r", settings.get("r", 8), 1)
        self._alpha = checks.number("lora_alpha", settings.get("lora_alpha", 8))
        self.uses_rslora, self.uses_dora = (
            _flag("use_rslora", settings),
            _flag("use_dora", settings),
        )
        self.has_lora_bias = _flag("lora_bias", settings)
        if self.uses_dora and self.has_lora_bias:
            raise ValueError("use_dora and lora_bias are both set, which PEFT does not allow")
        bias = checks.choice("bias", settings.get("bias") or "none", ("none", "all", "lora_only"))
        self.trains_biases = bias != "none"
        init = str(settings.get("init_lora_weights")).lower()
        self.subtracts = init if init in _SUBTRACTING_INITS else None
        self.starts_random = not settings.get("init_lora_weights", True)
        self.copied = checks.items("modules_to_save", _names("modules_to_save", settings))
        self._token_ids = settings.get("trainable_token_indices")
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
        is_tying = _flag("ensure_weight_tying", settings)
        self.ties_copies = is_tying and _names_a_tied_layer(self.copied)
        self.ties_lora = is_tying and not self.ties_copies and _names_a_tied_layer(self._targets)

    def targets(self, module: str, is_inner_linear: bool = True) -> bool:
        names = self._spellings(module)
        if (self._excluded and _is_named(self._excluded, names)) or self.saves(module):
            return False
        if isinstance(self._targets, str):
            is_shorthand = self._targets.lower() == "all-linear"
            return is_inner_linear if is_shorthand else _is_named(self._targets, names)
        if any(name in self._targets for name in names):  # A full name bypasses the layer filter.
            return True
        return _is_named(self._targets, names) and (
            not self._layers or self._layer_of(module) in self._layers
        )

    def saves(self, module: str) -> bool:
        """Whether modules_to_save names a module, or a container that it is in."""
        return bool(self.copied) and any(f".{name}." in f".{module}." for name in self.copied)

    def once_saved(self, module: str) -> bool:
        """Whether older PEFT saved a module, by a suffix: `norm` also named `input_layernorm`."""
        return any(f"{name}." in f"{module}." for name in self.copied)

    def rank(self, module: str) -> int:
        return _first_match(self._rank_pattern, self._spellings(module), self._rank)

    def scale(self, module: str) -> float:
        alpha = _first_match(self._alpha_pattern, self._spellings(module), self._alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.uses_rslora else rank)

    def trainable_tokens(self, modules: list[str], embedding: str) -> dict[str, list[int]]:
        """The rows of each module that the adapter replaces, in the order that it saves them."""
        key, given = "trainable_token_indices", self._token_ids
        found: dict[str, list[int]] = {}
        if not given:
            return {}
        for name, listed in (given if isinstance(given, Mapping) else {embedding: given}).items():
            ids = [checks.integer(key, token, 0) for token in checks.items(key, listed)]
            if not ids or len(set(ids)) < len(ids):
                checks.invalid(key, ids, "a list of ids with none repeated")
            named = [module for module in modules if _is_named([name], (module,))]
            if not named:
                raise ValueError(f"{key} names {name!r}, which the model lacks. {self.ask_base()}")
            found |= dict.fromkeys(named, ids)
        return found

    def ask_base(self) -> str:
        return (
            f"It seems made for another base model (base_model_name_or_path: {self.base_model!r})"
        )

    def _spellings(self, module: str) -> tuple[str, ...]:
        return (module, module.removeprefix(self._lost_prefix)) if self._lost_prefix else (module,)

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
    init = settings.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _PLAIN_INITS | _SUBTRACTING_INITS:
        raise ValueError(
            f"init_lora_weights={init!r} is not supported, as its change to the base weights "
            f"cannot be repeated. {CONVERT}"
        )
    refuse_variants(settings)


def _flag(key: str, settings: Mapping[str, Any]) -> bool:
    value = settings.get(key) or False
    if value not in (True, False):
        checks.invalid(key, value, "true or false")
    return bool(value)


def _mapping(key: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    value = settings.get(key) or {}
    if not isinstance(value, Mapping):
        checks.invalid(key, value, "an object")
    return value


def _names(key: str, settings: Mapping[str, Any]) -> str | list[str]:
    """A regular expression, or a list of name endings."""
    value = settings.get(key) or []
    return (
        value if isinstance(value, str) else [checks.text(key, v) for v in checks.items(key, value)]
    )


def _names_a_tied_layer(names: str | list[str]) -> bool:
    if isinstance(names, str):
        return _is_named(names, _TIED_NAMES)
    return any(name.rpartition(".")[2] in _TIED_NAMES for name in names)


def _is_named(names: str | list[str], spellings: tuple[str, ...]) -> bool:
    if isinstance(names, str):
        return any(_match(names, module) for module in spellings)
    return any(f".{module}".endswith(f".{name}") for module in spellings for name in names)


def _first_match(patterns: Mapping[str, Any], spellings: tuple[str, ...], default: Any) -> Any:
    for pattern, value in patterns.items():
        if _is_named(rf"(.*\.)?({pattern})", spellings):
            return value
    return patterns.get(spellings[0], default)


def _match(pattern: str, module: str) -> Any:
    try:
        return _compiled(pattern).fullmatch(module, timeout=_REGEX_TIMEOUT_SECONDS)
    except (regex.error, TimeoutError) as error:
        cause = f"adapter_config.json has an unusable regular expression, {pattern!r}: {error}"
        raise ValueError(cause) from error


@functools.lru_cache(maxsize=4096)  # A config may have a pattern for each of a model's modules.
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern, cache_pattern=False)
