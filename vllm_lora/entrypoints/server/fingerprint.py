"""A reply's `system_fingerprint`, which names the content of the base model and the adapter."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from vllm_lora.config import ModelConfig
from vllm_lora.model_loader.files import tensor_spans
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.model_loader.weights import serving_type
from vllm_lora.request import Adapter

_MAX_WHOLE_BYTES = 64 * 2**20  # A larger checkpoint is sampled, so that a start stays quick.
_NUM_SAMPLES, _SAMPLE_BYTES = 4, 4096  # For each tensor.
_NOT_CONTENT = "_name_or_path", "transformers_version", "_from_model_config", "_commit_hash"


def base_fingerprint(info: ModelInfo, config: ModelConfig) -> str:
    """A hash of the model's settings, type, tokenizer and weights, wherever its files are."""
    configs = [
        {key: value for key, value in settings.items() if key not in _NOT_CONTENT}
        for settings in (info.hf_config.to_dict(), info.generation_config)
    ]
    parts: list[object] = [*configs, serving_type(info, config)]
    if (tokenizer := info.tokenizer) is not None:
        whole = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        parts += whole, tokenizer.special_tokens_map, tokenizer.chat_template
    if config.dummy_weights:
        parts.append(config.seed)
    else:
        paths = {stored.path for stored in info.files.tensors.values()}
        is_small = sum(path.stat().st_size for path in paths) <= _MAX_WHOLE_BYTES
        parts.append(sorted(one for path in paths for one in _tensor_hashes(path, is_small)))
    text = json.dumps(parts, sort_keys=True, default=str)
    return f"fp_{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def fingerprint_of(base: str, adapter: Adapter | None) -> str:
    if adapter is None:
        return base
    content = f"{adapter.digest} {adapter.tokenizer_key or ''}"
    return f"{base}_{hashlib.sha256(content.encode()).hexdigest()[:16]}"


def _tensor_hashes(path: Path, is_whole: bool) -> Iterator[tuple[str, list[int], str]]:
    with path.open("rb", buffering=0) as file:
        for name, shape, start, stop in tensor_spans(path):
            digest = hashlib.sha256()
            length = stop - start if is_whole else min(stop - start, _SAMPLE_BYTES)
            spare = stop - start - length
            for skip in sorted({spare * n // (_NUM_SAMPLES - 1) for n in range(_NUM_SAMPLES)}):
                file.seek(start + skip)
                digest.update(file.read(length))
            yield name, shape, digest.hexdigest()
