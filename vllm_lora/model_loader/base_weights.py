"""The base model's own tensors, for the adapter features that are defined in terms of them."""

from functools import cached_property

import torch
from torch import Tensor

from vllm_lora.layers.overrides import HEAD
from vllm_lora.model_loader.checkpoint import Checkpoint
from vllm_lora.model_loader.files import ModelFiles
from vllm_lora.models.causal_lm import CausalLM


class BaseWeights:
    """Reads unsharded base weights from the checkpoint on demand: the worker's copies are packed
    for a device. With no `files`, as under load_format="dummy", only the config is known."""

    def __init__(self, model: CausalLM, files: ModelFiles | None) -> None:
        self._checkpoint = Checkpoint(files, model.backbone) if files else None
        self._specs, self._is_declared_tied = model.module_specs(), model.lm_head.tied
        embedding = model.token_embedding
        self._partners = {embedding: HEAD, HEAD: embedding} if self._is_declared_tied else {}
        # For each module, the last PiSSA or OLoRA factors asked for. Adapters of one recipe share
        # them, and PiSSA's take long to compute.
        self.factors: dict[tuple[str, ...], tuple[object, Tensor, Tensor]] = {}

    @property
    def is_known(self) -> bool:
        return self._checkpoint is not None

    @cached_property
    def is_tied(self) -> bool:
        """Whether the head is the embedding. As in transformers, not if its saved values differ."""
        names = [name for name in self._partners if f"{name}.weight" in (self._checkpoint or ())]
        if len(names) < 2:
            return self._is_declared_tied
        return torch.equal(*(self.weight((name,)) for name in names))

    def weight(self, pieces: tuple[str, ...]) -> Tensor:
        """The weights of these modules, concatenated, in the checkpoint's layout."""
        return self._join(pieces, "weight")

    def bias(self, pieces: tuple[str, ...]) -> Tensor:
        return self._join(pieces, "bias")

    def _join(self, pieces: tuple[str, ...], role: str) -> Tensor:
        if self._checkpoint is None:
            raise ValueError(
                f"it depends on the base model's {pieces[0]}.{role}, which load_format='dummy' "
                "does not read. Load the real weights"
            )
        tensors = []
        for name in pieces:
            spec = self._specs[name]
            if role == "weight" and f"{name}.weight" not in self._checkpoint:
                name = self._partners.get(name, name)
            shape = spec.weight_shape if role == "weight" else (spec.out_features,)
            tensors.append(self._checkpoint.read(f"{name}.{role}", shape))
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
