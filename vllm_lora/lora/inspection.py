"""Describe an adapter, and check it as far as can be done without the base model's weights."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vllm_lora.config import EngineConfig, ModelConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.layers.base import ModuleSpec
from vllm_lora.layers.overrides import HEAD
from vllm_lora.lora import sources
from vllm_lora.lora.loader import FAULTS, AdapterLoader, as_sentence, readable_limit
from vllm_lora.lora.peft_format.files import AdapterFiles
from vllm_lora.lora.peft_format.keys import Key, Namings, parse_keys
from vllm_lora.lora.peft_format.matching import LORA_ROLES, MISMATCH, Matcher
from vllm_lora.lora.peft_format.peft_config import read_settings
from vllm_lora.lora.peft_format.tensor_file import read_tensors
from vllm_lora.lora.peft_format.tokenizers import AdapterTokenizers
from vllm_lora.lora.peft_format.warnings import config_warnings
from vllm_lora.lora.sources import local
from vllm_lora.model_loader.info import ModelInfo, describe_model
from vllm_lora.storage.file_names import TOKENIZER_FILES
from vllm_lora.storage.remote import redacted

_FEATURES_BY_SETTING = {
    "use_rslora": "rslora",
    "rank_pattern": "rank_pattern",
    "alpha_pattern": "alpha_pattern",
    "use_dora": "dora",
    "lora_bias": "lora_bias",
    "modules_to_save": "modules_to_save",
    "trainable_token_indices": "trainable_tokens",
}


@dataclass
class Report:
    """What `vllm-lora inspect` prints, filled in as far as the adapter could be read."""

    adapter: str
    model: str | None
    servable: bool = False
    problem: str | None = None
    weights_file: str | None = None
    file_bytes: int | None = None
    base_model: str | None = None
    ranks: list[int] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    num_modules: int | None = None
    features: list[str] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    num_parameters: int | None = None
    vocab_size: int | None = None
    warnings: list[str] = field(default_factory=list)


def inspect_adapter(path: str, config: EngineConfig, has_model: bool) -> Report:
    """Report on an adapter. A fault of the model, other than its tokenizer's, raises
    `ValueError`."""
    assert config.lora is not None
    report = Report(redacted(path), config.model.model if has_model else None)
    info = _describe(config.model, report) if has_model else None
    limit, held = readable_limit(), ExitStack()
    try:
        if sources.is_downloaded(path):
            path = str(held.enter_context(sources.download(path, config.model, limit)))
        files = local.locate(path)
        report.weights_file, report.file_bytes = str(files.weights), files.weights.stat().st_size
        settings = read_settings(files.config)
        tensors = read_tensors(files.weights, None, limit)
        keys = parse_keys(tensors, ())
        _summarise(report, files, settings, tensors, keys)
        if info is None:
            _check_alone(settings, tensors, keys)
            report.warnings += config_warnings(settings)
        else:
            without_weights = dataclasses.replace(config.model, dummy_weights=True)
            loader = AdapterLoader(info, without_weights, config.lora, limit)
            loader.warn = lambda _, warning: report.warnings.append(warning)
            checked = loader.read(files)
            report.vocab_size = checked.vocab_size
            AdapterTokenizers(info).load(files, checked.vocab_size)
        report.servable = report.problem is None
    except FAULTS as error:
        report.problem = as_sentence(error)
    finally:
        held.close()
    return report


def _describe(config: ModelConfig, report: Report) -> ModelInfo:
    try:
        return describe_model(config)
    except VLLMValidationError as error:
        if error.parameter != "tokenizer":
            raise
        info = describe_model(dataclasses.replace(config, tokenizer=None))
        is_whole = info.files.has_weights or any(map(info.files.holds, TOKENIZER_FILES))
        if is_whole or config.tokenizer != config.model:
            report.problem = as_sentence(error)
        else:  # A config alone stands for a model that is elsewhere.
            report.warnings.append("The model has only its config, so no tokenizer was checked.")
        return info


def _summarise(
    report: Report,
    files: AdapterFiles,
    settings: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    keys: list[Key],
) -> None:
    adapted = [key for key in keys if key.role in ("a", "embedding_a")]
    report.base_model = str(settings.get("base_model_name_or_path") or "") or None
    report.ranks = sorted({rank for key in adapted for rank in tensors[key.spelling].shape[:1]})
    report.targets = sorted({key.module.rpartition(".")[2] for key in adapted})
    report.num_modules = len(adapted)
    report.dtypes = sorted({str(tensors[k.spelling].dtype).removeprefix("torch.") for k in keys})
    report.num_parameters = sum(tensors[key.spelling].numel() for key in keys)
    init = str(settings.get("init_lora_weights")).lower()
    found = {feature: settings.get(key) for key, feature in _FEATURES_BY_SETTING.items()} | {
        "layer_subset": settings.get("layers_to_transform") not in (None, []),
        "trained_biases": settings.get("bias") not in (None, "none"),
        "embedding_lora": any(key.role == "embedding_a" for key in adapted),
        "head_lora": any(key.module.startswith(HEAD) for key in adapted),
        "pissa": init == "pissa",
        "olora": init == "olora",
        "new_embeddings": files.new_embeddings(),
        "tokenizer_files": files.tokenizer_files(),
    }
    report.features = [feature for feature, is_used in found.items() if is_used]


def _check_alone(
    settings: Mapping[str, Any], tensors: Mapping[str, Tensor], keys: list[Key]
) -> None:
    """Check the LoRA tensors against the config, on a made-up model with just their modules."""
    keys = [key for key in keys if key.role in LORA_ROLES]
    if not keys:
        raise ValueError(f"it holds no LoRA tensors: {MISMATCH}")
    embeddings = {key.module for key in keys if key.role.startswith("embedding")}
    size = Matcher.ANY
    specs = {
        module: ModuleSpec(module, "embedding" if module in embeddings else "linear", size, size)
        for module in (key.module for key in keys)
    }
    own = {key.spelling: tensors[key.spelling] for key in keys}
    # With no targets in the config, the architecture's defaults are taken to be these.
    matcher = Matcher(settings, own, Namings(specs), tuple(specs))
    for module in specs:
        matcher.update(module, matcher.config.targets(module) or matcher.config.ties_lora, False)
    matcher.finish()
