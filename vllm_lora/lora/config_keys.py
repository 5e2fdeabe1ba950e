"""Which keys of adapter_config.json are served, refused, or only a trainer's notes."""

import re
from collections.abc import Mapping
from typing import Any

from packaging.version import InvalidVersion, Version

# The newest PEFT whose keys are all in the tables below.
FOLLOWED_PEFT = Version("0.22.0")

READ = {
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
# Words that name a trainer, or the way that it ran.
_NOTE = re.compile(
    r"^_|^use_(lora|peft)$|(?<![^_])(unsloth|axolotl|llama_?factory|trl|swift|wandb|mlflow|deepspeed|fsdp|liger"
    r"|train(ed|er|ing)?|eval|dataset|epochs?|steps?|seed|batch|loss|lr|learning|optimizer"
    r"|loraplus|gradient|checkpoint(ing)?|cache|flash|amp|cuda|gpu|[bf][fp](8|16)|[48]bit|qlora|bnb"
    r"|quantization|notes?|comments?|description|metadata|tags|created|author|version)"
    r"(?![^_])"
)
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
                f"newer than PEFT {FOLLOWED_PEFT}. {_MERGE}. If the key is only a note, delete it"
            )


def unknown_keys(settings: Mapping[str, Any]) -> list[str]:
    """The keys that are set, and that PEFT would drop."""
    return sorted(filter(settings.get, settings.keys() - READ - _IGNORED - _REFUSED.keys()))


def _may_be_variant(key: str, value: Any, peft_version: Any) -> bool:
    """PEFT has switched each of its variants on with a flag, a list or a config, never a text."""
    if _NOTE.search(key.lower()):
        return False
    if key.startswith("use_"):  # Forks add these, under the version that they started from.
        return True
    try:
        is_newer = Version(str(peft_version).partition("@")[0]) > FOLLOWED_PEFT
    except InvalidVersion:  # Before 0.18, or saved by another library.
        return key.endswith("_config")
    return is_newer and not isinstance(value, str)
