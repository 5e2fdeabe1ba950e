"""Warnings about an adapter that is served all the same."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from vllm_lora.checks import listed
from vllm_lora.lora.peft_format.checked import CheckedAdapter
from vllm_lora.lora.peft_format.config_keys import unknown_keys
from vllm_lora.lora.peft_format.files import AdapterFiles
from vllm_lora.lora.peft_format.tensor_file import is_zero
from vllm_lora.model_loader.info import ModelInfo, with_older_rope_keys
from vllm_lora.storage.file_names import CONFIG_FILE, MODEL_CONFIG_FILE
from vllm_lora.storage.text import read_json_object

_MAX_LISTED = 8
_IN_HUB_CACHE = re.compile(r"(?:.*/)?models--[^/]*--([^/]+)(?:/snapshots/[^/]+)?")
_DIGEST = re.compile(r"[0-9a-f]{32}")
# The words by which a quantised or converted copy's name differs from the original's.
_OF_A_COPY = re.compile(
    r"meta|hf|unsloth|bnb|awq|gptq|gguf|mlx|hqq|quanti[sz]ed|dynamic|[nf][fp]4|(mx|nv)fp4|fp8"
    r"|[bf][fp]16|int[48]|\d+bits?|w\d+a\d+|g\d+"
)


def config_warnings(settings: Mapping[str, Any]) -> Iterator[str]:
    if notes := unknown_keys(settings):
        yield f"{CONFIG_FILE} sets {listed(notes, _MAX_LISTED)}, which is ignored, as in PEFT."
    if settings.get("lora_alpha") == 0:
        others = " that alpha_pattern does not name" if settings.get("alpha_pattern") else ""
        yield f"lora_alpha is 0, so its LoRA changes nothing in any module{others}."


def weights_warnings(checked: CheckedAdapter) -> Iterator[str]:
    if absent := checked.absent_targets:
        yield (
            f"target_modules names {len(absent)} modules that have no tensors in its file "
            f"({listed(absent, 2)}). As in PEFT, they stay as the base model has them."
        )
    updates = checked.updates.values()
    # An embedding starts with A at zero, and a linear layer with B.
    factors = ((u.a, u.b) for u in updates if u.a is not None and u.b is not None)
    if all(is_zero(b) or is_zero(a) for a, b in factors):
        yield "Every lora_B in it is zero: its LoRA changes nothing."
    biased = [update for update in updates if update.rank and update.spec.has_bias]
    if checked.config.trains_biases and any(update.bias is None for update in biased):
        yield "It was trained with biases that were not saved. As in PEFT, the base model's apply."


class BaseMatch:
    """Looks for signs that an adapter was trained on another model than this one."""

    def __init__(self, model: ModelInfo) -> None:
        self._name, self._rope = model.files.name, _rope_of(model.hf_config.to_dict())
        saved_as = read_json_object(model.files.config_path).get("_name_or_path") or self._name
        names = self._name, os.path.realpath(os.path.expanduser(self._name)), str(saved_as)
        self._bare_names = [_bare_name(name) for name in names]
        # A store's model is served from a copy under a digest, which tells nothing.
        self._is_nameless = all(_DIGEST.fullmatch("".join(name)) for name in self._bare_names)

    def warnings(self, files: AdapterFiles, settings: Mapping[str, Any]) -> Iterator[str]:
        named = settings.get("base_model_name_or_path")
        if named and not self._is_nameless and _bare_name(str(named)) not in self._bare_names:
            yield (
                f"It names {named!r} as its base model, and this one is {self._name!r}. Unless "
                "they hold the same weights, its answers are not those that it was trained for."
            )
        own = _saved_rope(files)
        if self._rope and any(self._rope.get(key) != value for key, value in own.items()):
            yield (
                f"The {MODEL_CONFIG_FILE} beside it has the rotary settings {own}, but as in PEFT "
                f"the base model's apply: {self._rope}. If it was trained with its own, start the "
                "engine with those in hf_overrides."
            )


def _bare_name(model: str) -> list[str]:
    """The words of a model's name, without its owner, its place and its quantisation."""
    path = model.replace("\\", "/").rstrip("/").lower()
    name = found[1] if (found := _IN_HUB_CACHE.fullmatch(path)) else path.rpartition("/")[2]
    words = re.split(r"[-_. ]+", name.rpartition("--")[2])
    return [word for word in words if not _OF_A_COPY.fullmatch(word)]


def _saved_rope(files: AdapterFiles) -> dict[str, Any]:
    path = files.folder / MODEL_CONFIG_FILE
    try:
        return _rope_of(read_json_object(path)) if os.path.isfile(path) else {}
    except (ValueError, TypeError):  # PEFT never opens it, so it may hold anything.
        return {}


def _rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's rotary settings, in one spelling for all releases of transformers."""
    older = with_older_rope_keys(config)
    rope = dict(older.get("rope_scaling") or {})
    if "rope_scaling" in older or older.get("rope_theta"):
        spelled = rope.pop("type", "default")
        rope.setdefault("rope_type", spelled)
    rope["rope_theta"] = older.get("rope_theta")
    return {key: value for key, value in rope.items() if value is not None}
