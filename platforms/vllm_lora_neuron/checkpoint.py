"""The model folder that the SDK reads: our config.json, and links to the weights.

An adapter that changes the embedding or the head gets its own rows in both, after the model's.
"""

import json
import logging
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vllm_lora.layers.overrides import HEAD
from vllm_lora.model_loader.base_weights import BaseWeights
from vllm_lora.model_loader.checkpoint import Checkpoint
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora_neuron.architecture import Architecture
from vllm_lora_neuron.cache import Cache
from vllm_lora_neuron.conversion import EMBEDDING, Tables

logger = logging.getLogger(__name__)

_TABLE_NAMES = f"{EMBEDDING}.weight", f"{HEAD}.weight"
_ALL_SPELLINGS = {*_TABLE_NAMES, "embed_tokens.weight"}
_SHARD_BYTES = 2**31  # Bounds the memory that copying takes.
_METADATA = {"format": "pt"}


class StagedModel(NamedTuple):
    folder: Path
    family: str
    hf_settings: dict[str, Any]
    sources: list[Path]  # The model's own weight files.
    # By adapter, and None for all that have no tables: where its tokens lie among the SDK's.
    vocabularies: dict[str | None, slice]

    @property
    def window(self) -> int | None:
        return self.hf_settings["sliding_window"]


def stage_model(
    folder: Path,
    architecture: Architecture,
    tables: Mapping[str, Tables],
    dtype: torch.dtype,
    cache: Cache,
    vocab_multiple: int = 1,
) -> StagedModel:
    info, model = architecture.info, architecture.model
    base, checkpoint = BaseWeights(model, info.files), Checkpoint(info.files, model.backbone)
    _check_tensors(model, checkpoint)
    sources = sorted({stored.path for stored in info.files.tensors.values()})
    folder.mkdir()
    vocabularies: dict[str | None, slice] = {None: slice(0, info.vocab_size)}
    size, is_tied, files = info.vocab_size, base.is_tied, sources
    for digest, own in tables.items():
        vocabularies[digest] = slice(size, size := size + len(own.head))
    padding = torch.zeros(-size % vocab_multiple, info.hf_config.hidden_size, dtype=dtype)
    size += len(padding)
    # The SDK fills a tied head from the embedding, but not the other way round.
    if size > info.vocab_size or _TABLE_NAMES[0] not in checkpoint:
        first = (base.weight((name,)).to(dtype) for name in (EMBEDDING, HEAD))
        joined = map(torch.cat, zip(first, *tables.values(), (padding, padding), strict=True))
        path, is_tied = folder / "tables.safetensors", False
        save_file(dict(zip(_TABLE_NAMES, joined, strict=True)), path, _METADATA)
        files = [path, *(file for source in sources for file in _without_tables(source, cache))]
    _link(folder, files)
    hf_settings = architecture.hf_settings | {"vocab_size": size, "tie_word_embeddings": is_tied}
    (folder / "config.json").write_text(json.dumps(hf_settings))
    return StagedModel(folder, architecture.family, hf_settings, sources, vocabularies)


def _check_tensors(model: CausalLM, checkpoint: Checkpoint) -> None:
    """Check the tensors' headers. The SDK would find a fault after compiling, or not at all."""
    shapes = {}
    for name, spec in model.module_specs().items():
        shapes[f"{name}.weight"] = spec.weight_shape
        if spec.has_bias:
            shapes[f"{name}.bias"] = (spec.out_features,)
    if model.lm_head.tied:  # Either name may hold the shared matrix.
        for name in [name for name in _TABLE_NAMES[::-1] if name not in checkpoint][:1]:
            del shapes[name]
    for name, shape in shapes.items():
        checkpoint.check(name, shape)


def _without_tables(source: Path, cache: Cache) -> list[Path]:
    """The file's tensors less the embedding and head. NxDI refuses a name that two files hold."""
    if not _ALL_SPELLINGS & set(_names_in(source)):
        return [source]
    description = "without tables", cache.digests([source])
    entry = cache.entry(description, partial(_copy_without_tables, source))
    return sorted(entry.glob("*.safetensors"))


def _copy_without_tables(source: Path, folder: Path) -> None:
    names = [name for name in _names_in(source) if name not in _ALL_SPELLINGS]
    num_bytes = source.stat().st_size
    logger.warning("Copying %s (%.1f GiB) into the cache, once.", source.name, num_bytes / 2**30)
    num_shards = min(math.ceil(num_bytes / _SHARD_BYTES), len(names))
    for index in range(num_shards):
        with safe_open(source, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in names[index::num_shards]}
            save_file(tensors, folder / f"{index}.safetensors", _METADATA)


def _link(folder: Path, files: list[Path]) -> None:
    weight_map: dict[str, str] = {}
    for index, file in enumerate(files):
        link = folder / f"model-{index:05}.safetensors"
        link.symlink_to(file)
        weight_map |= dict.fromkeys(_names_in(file), link.name)
    metadata = {"total_size": sum(file.stat().st_size for file in files)}
    index_text = json.dumps({"metadata": metadata, "weight_map": weight_map})
    (folder / "model.safetensors.index.json").write_text(index_text)


def _names_in(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())
