"""From the configuration to a loaded model: every check first, and the compile last."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.model_loader.info import ModelInfo, describe_model
from vllm_lora.model_loader.weights import serving_type
from vllm_lora_neuron.adapters import RegisteredAdapters, stage_adapter, target_modules
from vllm_lora_neuron.architecture import Architecture, check_for_lora, check_targets, describe
from vllm_lora_neuron.cache import Cache
from vllm_lora_neuron.checkpoint import stage_model
from vllm_lora_neuron.compiled import CompiledModel
from vllm_lora_neuron.conversion import Factors
from vllm_lora_neuron.nxdi import NxdiModel, StagedLora
from vllm_lora_neuron.nxdi_config import length_keywords, vocab_multiple
from vllm_lora_neuron.sdk import TNX
from vllm_lora_neuron.settings import Draft, Settings
from vllm_lora_neuron.tnx import TnxModel

logger = logging.getLogger(__name__)


class Loader:
    """Checks, stages and loads a model. Checks of config.json come before any weight download."""

    def __init__(self, config: EngineConfig, settings: Settings, model: ModelInfo) -> None:
        self._config, self.settings, self.max_model_len = config, settings, model.max_model_len
        self._architecture = describe(model, settings, model.max_model_len)
        length_keywords(settings, model.max_model_len)
        if config.lora and config.lora.modules:
            check_for_lora(self._architecture, settings.num_cores)
        self._draft = self._describe_draft(settings.draft) if settings.draft else None
        self._dtype = serving_type(model, replace(config.model, dtype=settings.dtype))
        lora_dtype = config.lora.dtype if config.lora else "auto"
        for name, dtype in ("kv_cache_dtype", config.cache.dtype), ("lora_dtype", lora_dtype):
            if dtype != "auto" and getattr(torch, dtype) != self._dtype:
                checks.invalid(name, dtype, f"'auto' on Neuron, or the model's {self._dtype}")
        self.adapters = RegisteredAdapters(config, model, self._dtype) if config.lora else None

    def load(self, folder: Path) -> tuple[CompiledModel, dict[str | None, slice]]:
        """Stage files in `folder`, and load the model. Also returns `StagedModel.vocabularies`."""
        converted, cache = self.adapters.hand_over() if self.adapters else {}, Cache()
        lora = self._stage_lora(folder, {d: c.factors for d, c in converted.items() if c.factors})
        tables = {digest: own.tables for digest, own in converted.items() if own.tables}
        for digest, own in tables.items():
            logger.warning(
                "Adapter %r changes the embedding or the head, so the model carries a merged copy "
                "of both for it: %.1f MiB more device memory. The host samples for all requests.",
                self._name_of(digest),
                sum(table.nbytes for table in own) / 2**20,
            )
        is_tnx = self.settings.framework == TNX
        multiple = 1 if is_tnx else vocab_multiple(self.settings, has_tables=bool(tables))
        staged = stage_model(
            folder / "model", self._architecture, tables, self._dtype, cache, multiple
        )
        del converted, tables  # The SDK is about to need the memory.
        settings, length, dtype = self.settings, self.max_model_len, self._dtype
        if is_tnx:
            return TnxModel(settings, staged, length, dtype), staged.vocabularies
        draft = self._draft and stage_model(folder / "draft", self._draft, {}, dtype, cache)
        return NxdiModel(settings, staged, length, dtype, lora, draft, cache), staged.vocabularies

    def _describe_draft(self, draft: Draft) -> Architecture:
        # Its context does not bind: past it, fewer drafts are accepted, and that is all.
        plain = replace(self._config.model, tokenizer=None, max_model_len=None, hf_overrides={})
        info = describe_model(replace(plain, model=draft.model, revision=draft.revision))
        if info.vocab_size != self._architecture.info.vocab_size:
            wanted = f"the model's {self._architecture.info.vocab_size}"
            checks.invalid("The speculative model's vocab_size", info.vocab_size, wanted)
        return describe(info, self.settings, self.max_model_len)

    def _stage_lora(self, root: Path, adapters: dict[str, dict[str, Factors]]) -> StagedLora | None:
        if not adapters:
            return None
        targets = target_modules(*adapters.values())
        check_targets(self._architecture, targets, self.settings)
        names = {digest: self._name_of(digest) for digest in adapters}
        rank = max(stage_adapter(root / digest, factors) for digest, factors in adapters.items())
        folders = {name: str(root / digest) for digest, name in names.items()}
        return StagedLora(names, folders, rank, targets)

    def _name_of(self, digest: str) -> str:
        assert self.adapters is not None
        return self.adapters.name_of(digest)
