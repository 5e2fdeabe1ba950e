"""Which keys of adapter_config.json are served, refused, or only a trainer's notes."""

import re
from collections.abc import Mapping
from typing import Any

from packaging.version import InvalidVersion, Version

# The newest PEFT whose keys are all in the tables below.
FOLLOWED_PEFT = Version("0.22.0")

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
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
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
    "velora_config",
    "monteclora_config",
}
_REFUSED = {
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QALoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on raw parameters",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "use_bdlora": "BD-LoRA",
    "megatron_config": "Megatron's layers",
    "enable_lora": "grouped LoRA",
}
_TRAINERS = re.compile(
    r"^_|unsloth|axolotl|llama_?factory|^trl_|swift|wandb|mlflow|deepspeed|liger"
)
# Words for how a run was set up, which says nothing of the adapter's maths.
_RUN_WORD = re.compile(
    r"train(ed|er|ing)?|eval|dataset|epochs?|steps?|seed|batch|loss|lr|learning|rate|optimizer|fsdp"
    r"|loraplus|gradient|checkpoint(ing)?|reentrant|cache|flash|attn|attention|fast|amp|cuda|gpu"
    r"|packing|chat|template|tokenizer|[bf][fp](8|16)|[48]bit|qlora|bnb|double|quant(ization)?"
    r"|notes?|comments?|description|metadata|tags|created|author|version"
)
_NEUTRAL_WORDS = {"use", "config", "args", "num", "max", "size", "at", "by"}
_PEFT_WORD = re.compile(r"lora|scal(e|ing)|rank|alpha|init|target|layer|variant")
_MERGE = "Merge this adapter into its base model with PEFT, and serve the result as the model"


def refuse_variants(settings: Mapping[str, Any]) -> None:
    """Raise `ValueError` for a variant that is not served, or a key that may be a new one."""
    for key in filter(settings.get, _REFUSED):
        raise ValueError(
            f"adapter_config.json sets {_REFUSED[key]} ({key}), which is not supported. {_MERGE}"
        )
    for key in unknown_keys(settings):
        if _may_be_variant(key, settings[key], settings.get("peft_version")):
            raise ValueError(
                f"adapter_config.json sets {key!r}, which is not supported: it may be a variant "
                f"that PEFT {FOLLOWED_PEFT} lacks. {_MERGE}. If the key is only a note, delete it"
            )


def unknown_keys(settings: Mapping[str, Any]) -> list[str]:
    """The keys that are set, and that PEFT would drop."""
    return sorted(filter(settings.get, settings.keys() - _READ - _IGNORED - _REFUSED.keys()))


def _may_be_variant(key: str, value: Any, peft_version: Any) -> bool:
    """Whether an unknown key may switch on a variant, as PEFT's flags, lists and configs do."""
    key = key.lower()
    if _TRAINERS.search(key) or key in ("use_lora", "use_peft"):
        return False
    of_a_run = [bool(_RUN_WORD.fullmatch(w)) for w in key.split("_") if w not in _NEUTRAL_WORDS]
    try:
        if Version(str(peft_version).partition("@")[0]) > FOLLOWED_PEFT:
            is_mere_text = isinstance(value, str) and not _PEFT_WORD.search(key)
            return not (is_mere_text or all(of_a_run))
    except InvalidVersion:  # Before 0.18, or saved by another library.
        if key.endswith("_config"):
            return not any(of_a_run)
    # Forks add such flags, under the version that they started from.
    return key.startswith("use_") and not any(of_a_run)
