"""Read a model's configuration and tokenizer, before its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

from vllm_lora import checks
from vllm_lora.config import ModelConfig
from vllm_lora.host.imports import import_config_validators
from vllm_lora.layers.rotary import Rotary
from vllm_lora.model_loader.files import ModelFiles
from vllm_lora.model_loader.tokenizer import load_tokenizer
from vllm_lora.models import registry
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.storage.text import read_json_object


@dataclass(frozen=True)
class ModelInfo:
    """A model's files, class, configuration and tokenizer: everything but the weights."""

    files: ModelFiles
    model_class: type[CausalLM]
    hf_config: Any
    generation_config: Mapping[str, Any]
    tokenizer: Any  # None under skip_tokenizer_init.
    tokenizer_settings: Mapping[str, Any]  # Its tokenizer_config.json.
    max_model_len: int

    @property
    def vocab_size(self) -> int:
        return self.hf_config.vocab_size

    def build(self) -> CausalLM:
        """The model's layers, with no weights in them."""
        return self.model_class(self.hf_config)


def describe_model(config: ModelConfig) -> ModelInfo:
    files = ModelFiles(config)
    model_class, hf_config = _read_config(files, config.hf_overrides)
    # Building refuses settings that the architecture lacks, before any large download.
    rotaries = model_class(hf_config).layers_of(Rotary).values()
    for name in "vocab_size", "max_position_embeddings":
        checks.integer(name, getattr(hf_config, name, None), 1)
    longest = min((r.context_length for r in rotaries), default=hf_config.max_position_embeddings)
    if config.max_model_len and config.max_model_len > longest:
        checks.invalid("max_model_len", config.max_model_len, f"at most the model's {longest}")
    generation_path = files.find("generation_config.json")
    tokenizer, tokenizer_settings = load_tokenizer(config, files, hf_config)
    return ModelInfo(
        files=files,
        model_class=model_class,
        hf_config=hf_config,
        generation_config=read_json_object(generation_path) if generation_path else {},
        tokenizer=tokenizer,
        tokenizer_settings=tokenizer_settings,
        max_model_len=config.max_model_len or longest,
    )


def _read_config(files: ModelFiles, overrides: Any) -> tuple[type[CausalLM], Any]:
    settings = with_older_rope_keys(read_json_object(files.config_path))
    if not callable(overrides):
        settings |= with_older_rope_keys(overrides)
    if settings.get("quantization_config"):
        cause = "quantised checkpoints are not supported. Use 16-bit or float32 weights of one of"
        raise files.error(f"{cause}: {registry.supported()}")
    model_type = str(settings.pop("model_type", None))
    names = [str(n) for n in checks.items("architectures", settings.get("architectures") or ())]
    if model_type not in CONFIG_MAPPING and not settings.get("auto_map"):
        # Neither transformers nor the checkpoint has code for this type: trust the architecture.
        model_type = registry.model_type_of(names, model_type)
    model_class = registry.find(names, model_type)
    if model_class is None:
        raise files.error(
            f"{' or '.join(names) or 'a model'} with model_type {model_type!r} is not supported. "
            f"Supported: {registry.supported()}. Add another with vllm_lora.register_model"
        )
    if settings.get("is_causal") is False:
        checks.unsupported("is_causal=False", "Only causal attention is implemented.")
    if settings.get("per_layer_config"):
        checks.unsupported("per_layer_config", "All layers must share one configuration.")
    import_config_validators()
    try:
        if model_type in CONFIG_MAPPING:
            hf_config = AutoConfig.for_model(model_type, **settings)
        else:
            hf_config = _plain_config(model_type, settings)
        hf_config.name_or_path = files.name
    except Exception as error:  # transformers raises many kinds for a bad value.
        raise files.error("config.json is not valid: " + " ".join(str(error).split())) from error
    return model_class, (overrides(hf_config) or hf_config) if callable(overrides) else hf_config


def _plain_config(model_type: str, settings: dict[str, Any]) -> Any:
    """A config with config.json's keys as attributes, for a type that transformers lacks."""
    scaling = settings.pop("rope_scaling", None)
    hf_config = PretrainedConfig(**{"eos_token_id": None} | settings)
    hf_config.model_type, hf_config.rope_parameters = model_type, scaling
    return hf_config


def with_older_rope_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Spell `rope_parameters` as `rope_scaling` and keys of the config itself, which transformers
    4 and 5 both read. An override of one then leaves the others as the checkpoint has them."""
    settings = dict(settings)
    newer = settings.pop("rope_parameters", None)
    scaling = dict(settings.get("rope_scaling") or newer or {})
    for key in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
        settings[key] = scaling.pop(key)
    # In transformers 4, Phi-3 takes either no scaling or just a type and two lists of factors.
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind == "longrope" and "original_max_position_embeddings" in settings:
        scaling["type"] = scaling.pop("rope_type", kind)
        scaling.pop("original_max_position_embeddings", None)
    if scaling:
        settings["rope_scaling"] = None if kind == "default" else scaling
    return settings
