"""What is known of a model before its weights are read."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from vllm_lora import checks
from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.files import ModelFiles, read_json_object
from vllm_lora.models.llama import LlamaForCausalLM
from vllm_lora.models.rotary import context_length

ARCHITECTURES: Mapping[str, type[CausalLM]] = {"llama": LlamaForCausalLM}


@dataclass(frozen=True)
class ModelInfo:
    files: ModelFiles
    hf_config: Any
    generation_config: Mapping[str, Any]
    tokenizer: Any  # None under skip_tokenizer_init.
    max_model_len: int

    @property
    def vocab_size(self) -> int:
        return self.hf_config.vocab_size

    def build(self) -> CausalLM:
        """The model's layers, with no weights in them."""
        return ARCHITECTURES[self.hf_config.model_type](self.hf_config)


def describe_model(config: ModelConfig) -> ModelInfo:
    files = ModelFiles(config)
    hf_config = _read_config(files, config.hf_overrides)
    longest = context_length(hf_config)
    if config.max_model_len and config.max_model_len > longest:
        checks.reject("max_model_len", config.max_model_len, f"at most the model's {longest}")
    generation_path = files.find("generation_config.json")
    info = ModelInfo(
        files=files,
        hf_config=hf_config,
        generation_config=read_json_object(generation_path) if generation_path else {},
        tokenizer=None,
        max_model_len=config.max_model_len or longest,
    )
    info.build()  # Refuses settings that the architecture lacks, before any large download.
    return dataclasses.replace(info, tokenizer=_load_tokenizer(config, hf_config))


def _read_config(files: ModelFiles, overrides: Any) -> Any:
    settings = _with_older_rope_keys(read_json_object(files.config_path))
    if not callable(overrides):
        settings |= _with_older_rope_keys(overrides)
    model_type = settings.pop("model_type", None)
    architecture = ARCHITECTURES.get(str(model_type))
    names = settings.get("architectures")
    if architecture is None or (names and not str(names[0]).endswith("ForCausalLM")):
        supported = ", ".join(known.__name__ for known in ARCHITECTURES.values())
        raise files.error(f"{names or model_type} is not supported. Supported: {supported}")
    if settings.get("quantization_config"):
        raise files.error("quantised checkpoints are not supported. Use the 16-bit model")
    try:
        hf_config = AutoConfig.for_model(model_type, **settings)
        hf_config.name_or_path = files.name
    except Exception as error:  # transformers raises many kinds for a bad value.
        raise files.error("config.json is not valid: " + " ".join(str(error).split())) from error
    return (overrides(hf_config) or hf_config) if callable(overrides) else hf_config


def _with_older_rope_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Spell `rope_parameters` as `rope_scaling` and `rope_theta`, which transformers 4 and 5 both
    read. An override of one then leaves the other as the checkpoint has it."""
    settings = dict(settings)
    newer = settings.pop("rope_parameters", None)
    if scaling := dict(settings.get("rope_scaling") or newer or {}):
        if "rope_theta" in scaling:
            settings["rope_theta"] = scaling.pop("rope_theta")
        if scaling:
            settings["rope_scaling"] = scaling
    return settings


def _load_tokenizer(config: ModelConfig, hf_config: Any) -> Any:
    if config.tokenizer is None:
        return None
    folder = Path(config.tokenizer).expanduser()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(folder) if folder.is_dir() else config.tokenizer,
            revision=config.tokenizer_revision,
            cache_dir=config.download_dir,
            token=config.hf_token,
            trust_remote_code=config.trust_remote_code,
            use_fast=not config.slow_tokenizer,
            config=hf_config if config.tokenizer == config.model else None,
        )
        # Given no tokenizer files, transformers 5 can return one with special tokens only.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
    except Exception as error:  # transformers raises many kinds for missing or bad files.
        raise VLLMValidationError(
            f"Cannot load a tokenizer from {config.tokenizer!r}: {error}. Name one with "
            "tokenizer=, upgrade transformers if a newer release saved it, or pass "
            "skip_tokenizer_init=True and give prompts as token ids.",
            parameter="tokenizer",
        ) from error
    return tokenizer
