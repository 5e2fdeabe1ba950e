"""A model on NxD Inference: configure it, compile it or find it compiled, load it and call it."""

import copy
import logging
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_lora import checks
from vllm_lora_neuron import nxdi_config, toolchain
from vllm_lora_neuron.cache import Cache
from vllm_lora_neuron.checkpoint import StagedModel
from vllm_lora_neuron.compiled import Output, Rows
from vllm_lora_neuron.sampling import SamplingRouter
from vllm_lora_neuron.settings import Settings, blaming_overrides

logger = logging.getLogger(__name__)


class StagedLora(NamedTuple):
    names: Mapping[str, str]  # By digest.
    folders: Mapping[str, str]  # By name, in the order of their places on the device.
    rank: int
    target_modules: list[str]


class NxdiModel:
    def __init__(
        self,
        settings: Settings,
        staged: StagedModel,
        max_model_len: int,
        dtype: torch.dtype,
        lora: StagedLora | None,
        draft: StagedModel | None,
        cache: Cache,
    ) -> None:
        keywords = nxdi_config.neuron_keywords(settings, staged, max_model_len, dtype)
        config = _configure(settings, staged, copy.deepcopy(keywords), lora, draft)
        self.longest_prompt = max(nxdi_config.prefill_buckets(keywords))
        # NxDI pads anything narrower with position 1, and would then read a pad token's logits.
        self.lone_token_width = self.longest_prompt
        self.sampling = _router(config.neuron_config, staged.vocabularies[None].stop, bool(draft))

        description = {
            "toolchain": toolchain.describe(),
            "keywords": keywords,
            "models": [_describe(one, cache) for one in (staged, draft) if one],
            "lora": lora and [list(lora.names), lora.rank, lora.target_modules],
            "quantised": cache.digests(_files_at(keywords.get("quantized_checkpoints_path"))),
        }
        # A speculating model leaves its prefix on the class, which would rename our weights.
        _model_class(staged)._FUSED_PREFIX = ""
        with toolchain.private_scratch():
            # Always with our config: one read back from the artifact would renumber the adapters.
            self._model = _model_class(staged)(str(staged.folder), config)
            artifact = cache.entry(description, self._compile)
            logger.info("Loading the compiled model in %s.", artifact)
            self._model.load(str(artifact))

        self._indices: dict[str | None, int] = {}
        if lora:
            index_of = self._model.lora_model_manager.convert_adapter_id_to_index
            self._indices = {digest: index_of(name) for digest, name in lora.names.items()}
            self._indices[None] = len(lora.folders)

    def run(self, rows: Rows) -> Output:
        adapter_ids = None
        if self._indices:  # An adapter that only has tables takes the base model's place.
            indices = [self._indices.get(digest, self._indices[None]) for digest in rows.adapters]
            adapter_ids = torch.tensor(indices, dtype=torch.int32)
        output = self._model(
            input_ids=rows.token_ids,
            attention_mask=None,
            position_ids=rows.positions,
            seq_ids=rows.slots,
            sampling_params=rows.sampling,
            adapter_ids=adapter_ids,
        )
        if self.sampling.has_draft:
            return Output(_accepted_tokens(output.fused_outputs, rows.positions), None)
        if self.sampling.has_logits:
            return Output(None, output.logits[:, -1])
        return Output(output.tokens.reshape(-1, 1).tolist(), None)

    def _compile(self, folder: Path) -> None:
        logger.warning("Compiling the model for Neuron. It takes minutes, and is kept for reuse.")
        self._model.compile(str(folder))
        if not (folder / "model.pt").is_file():
            raise RuntimeError("NxD Inference reported no error, but wrote no model.pt.")


def _configure(
    settings: Settings,
    staged: StagedModel,
    keywords: dict[str, Any],
    lora: StagedLora | None,
    draft: StagedModel | None,
) -> Any:
    from neuronx_distributed_inference.models.config import FusedSpecNeuronConfig
    from neuronx_distributed_inference.modules.lora_serving import LoraServingConfig

    if lora:
        keywords["lora_config"] = LoraServingConfig(
            # Index 0 is an adapter. A place that none fills holds zeros, and serves the base model.
            max_loras=len(lora.folders) + 1,
            max_lora_rank=lora.rank,
            batch_size=settings.num_slots,
            target_modules=lora.target_modules,
            lora_ckpt_paths=dict(lora.folders),
        )
    with blaming_overrides(settings):
        neuron_config = _model_class(staged).get_neuron_config_cls()(**keywords)
    if lora and neuron_config.lora_config is None:  # It only warns of a keyword that it drops.
        raise RuntimeError("This release of NxD Inference did not take the LoRA configuration.")
    config = _inference_config(staged, neuron_config)
    if draft:
        if neuron_config.speculation_length in nxdi_config.prefill_buckets(keywords):
            wanted = "different from every prefill bucket, or NxDI takes a prompt for a draft"
            checks.invalid("num_speculative_tokens", neuron_config.speculation_length, wanted)
        own = _model_class(draft).get_neuron_config_cls()(**copy.deepcopy(keywords))
        own.enable_fused_speculation, own.speculation_length = False, 0
        other_class = (
            {} if draft.family == staged.family else {"draft_model_cls": _model_class(draft)}
        )
        config.fused_spec_config = FusedSpecNeuronConfig(
            _model_class(staged)._model_cls,
            draft_config=_inference_config(draft, own),
            draft_model_path=str(draft.folder),
            **other_class,
        )
    return config


def _inference_config(staged: StagedModel, neuron_config: Any) -> Any:
    from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config

    hook = load_pretrained_config(str(staged.folder))
    return _model_class(staged).get_config_cls()(neuron_config, load_config=hook)


def _model_class(staged: StagedModel) -> Any:
    name = staged.family.lower()
    module = import_module(f"neuronx_distributed_inference.models.{name}.modeling_{name}")
    return getattr(module, f"Neuron{staged.family}ForCausalLM")


def _router(neuron_config: Any, vocab_size: int, has_draft: bool) -> SamplingRouter:
    sampler = neuron_config.on_device_sampling_config
    if sampler is None:
        return SamplingRouter(vocab_size, 0, has_logits=True)
    # Unless it is dynamic, the graph may not read a request's settings. If it is deterministic,
    # it takes the median token where it should draw.
    top_k = sampler.global_topk if sampler.dynamic and not sampler.deterministic else 1
    return SamplingRouter(vocab_size, top_k, bool(neuron_config.output_logits), has_draft)


def _describe(staged: StagedModel, cache: Cache) -> list[Any]:
    tables = [digest for digest in staged.vocabularies if digest]
    return [staged.family, staged.hf_settings, cache.digests(staged.sources), tables]


def _files_at(path: str | None) -> list[Path]:
    return sorted(filter(Path.is_file, [Path(path), *Path(path).glob("*")])) if path else []


def _accepted_tokens(fused_outputs: list[torch.Tensor], positions: torch.Tensor) -> list[list[int]]:
    """Each row's accepted tokens, counted by position: in some releases the filler is a token."""
    tokens, next_positions = fused_outputs[0].tolist(), fused_outputs[3]
    if positions.shape[1] > 1:
        return [row[:1] for row in tokens]
    counts = (next_positions - positions).flatten().tolist()
    return [row[:count] for row, count in zip(tokens, counts, strict=True)]
