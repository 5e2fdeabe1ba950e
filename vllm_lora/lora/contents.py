"""What a checked adapter holds, module by module, before anything is derived from it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_lora.lora.peft_config import PeftConfig
from vllm_lora.lora.tensor_file import bits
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

    def tensors(self) -> list[Tensor | None]:
        rows = self.tokens.rows if self.tokens else None
        return [self.a, self.b, self.magnitude, self.lora_bias, self.weight, self.bias, rows]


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
            token_ids, tensors = update.tokens and update.tokens.ids, update.tensors()
            forms = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]
            settings = update.pieces, update.scale, update.subtracts, token_ids, forms
            digest.update(repr(settings).encode())
            for tensor in tensors:
                if tensor is not None:
                    digest.update(np.ascontiguousarray(bits(tensor)).data)
        return digest.hexdigest()
