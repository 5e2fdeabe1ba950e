"""What a checked adapter holds, module by module, before anything is derived from it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_lora.lora.peft_config import PeftConfig
from vllm_lora.models.layers import Part


class Tokens(NamedTuple):
    """Rows that replace those of a weight, or are added to it."""

    ids: list[int]
    rows: Tensor


@dataclass
class Update:
    """What the adapter does to one module. None leaves a thing as the base model has it."""

    part: Part
    pieces: tuple[str, ...]
    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank]
    scale: float = 0
    magnitude: Tensor | None = None
    lora_bias: Tensor | None = None
    weight: Tensor | None = None  # Shaped as in the checkpoint.
    bias: Tensor | None = None
    tokens: Tokens | None = None  # Laid over `weight`.
    # "pissa" or "olora", if PEFT would take that initial update out of the weight at each load.
    subtracts: str | None = None

    @property
    def rank(self) -> int:
        """As served."""
        return 0 if self.a is None else len(self.a) * (2 if self.subtracts else 1)

    def tensors(self) -> dict[str, Tensor]:
        found = vars(self) | {"tokens": self.tokens and self.tokens.rows}
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}


@dataclass
class Contents:
    config: PeftConfig
    updates: dict[str, Update]  # By the module's name in the adapter, in the model's order.
    vocab_size: int

    @cached_property
    def digest(self) -> str:
        """Of what was saved, not of what is derived, which rounds differently from run to run."""
        digest = hashlib.sha256(str(self.vocab_size).encode())
        for update in self.updates.values():
            token_ids = update.tokens and update.tokens.ids
            digest.update(repr((update.pieces, update.scale, update.subtracts, token_ids)).encode())
            for name, tensor in update.tensors().items():
                digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
                digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
