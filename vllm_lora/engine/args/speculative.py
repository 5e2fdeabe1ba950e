"""vLLM's spellings of speculative decoding, and the rule that it cannot be combined with LoRA."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_lora import checks
from vllm_lora.config import SpeculativeConfig
from vllm_lora.engine.args.compat import UNSET
from vllm_lora.engine.args.flags import option
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.prompt_lookup import NGRAM_NAMES

# Each separate argument, and its key in speculative_config.
_KEYS = {"spec_model": "model", "spec_method": "method", "spec_tokens": "num_speculative_tokens"}
_NEURON_KEYS = re.compile("speculation|fused_spec|eagle|medusa|token_tree")


@dataclass(kw_only=True, repr=False)
class SpeculativeArgs:
    speculative_config: Mapping[str, Any] | None = option(
        None, "Without LoRA: the method ngram on CPU and CUDA, or a draft model on Neuron."
    )
    spec_model: str | None = None
    spec_tokens: int | None = None
    spec_method: str | None = None

    def _speculative_config(
        self, lora_setting: str | None, neuron_overrides: Mapping[str, Any]
    ) -> SpeculativeConfig | None:
        """The speculative settings. `lora_setting` is the argument that asks for LoRA, if any."""
        names = "speculative_config", *_KEYS
        given = {name: value for name in names if (value := getattr(self, name)) not in UNSET}
        asking = [
            *given,
            *(f"override_neuron_config[{k!r}]" for k in _speculative_keys(neuron_overrides)),
        ]
        if lora_setting and asking:
            raise VLLMValidationError(
                f"LoRA is not supported with speculative decoding: {lora_setting} and {asking[0]} "
                "are both set. Unset one of them.",
                parameter=asking[0].partition("[")[0],
            )
        return _parse(given) if given else None


def _speculative_keys(neuron_overrides: Mapping[str, Any]) -> list[str]:
    return [key for key, value in neuron_overrides.items() if value and _NEURON_KEYS.search(key)]


def _parse(given: dict[str, Any]) -> SpeculativeConfig:
    argument, whole = next(iter(given)), given.pop("speculative_config", {})
    if not isinstance(whole, Mapping):
        checks.invalid("speculative_config", whole, "a dict")
    settings = {key: value for key, value in whole.items() if value is not None}
    for name, value in given.items():
        if settings.setdefault(_KEYS[name], value) != value:
            checks.invalid(
                name, value, f"unset, since the speculative {_KEYS[name]} is given twice"
            )
    model = settings.pop("model", None)
    if model is not None:
        model = checks.path_or_name(f"The model of {argument}", model)
    implied = "ngram" if model in NGRAM_NAMES else "draft_model"
    return SpeculativeConfig(
        argument=argument,
        method=checks.text("method", settings.pop("method", implied)),
        model=model,
        num_tokens=checks.optional_integer(
            "num_speculative_tokens", settings.pop("num_speculative_tokens", None), 1
        ),
        other_settings=settings,
    )
