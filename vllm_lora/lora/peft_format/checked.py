"""What a checked adapter holds, module by module, before anything is derived from it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_lora.layers.base import ModuleSpec
from vllm_lora.lora.peft_format.peft_config import PeftConfig
from vllm_lora.lora.peft_format.tensor_file import bits


class Tokens(NamedTuple):
    """Rows that replace those of a weight, or are added to it."""

    ids: list[int]
    rows: Tensor


@dataclass
class Update:
    """What the adapter does to one module. None leaves a thing as the base model has it."""

    spec: ModuleSpec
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
        """The rank as served, which PiSSA and OLoRA double."""
        return 0 if self.a is None else len(self.a) * (2 if self.subtracts else 1)

    def tensors(self) -> list[Tensor | None]:
        rows = self.tokens.rows if self.tokens else None
        return [self.a, self.b, self.magnitude, self.lora_bias, self.weight, self.bias, rows]


@dataclass
class CheckedAdapter:
    config: PeftConfig
    updates: dict[str, Update]  # By the module's name in the adapter, in the model's order.
    vocab_size: int
    digest: str
    absent_targets: list[str]  # Modules that the config names, and the file has nothing for.


def digest_of(vocab_size: int, updates: Iterable[Update]) -> str:
    """A hash of what was saved. What is derived from it rounds differently from run to run."""
    digest = hashlib.sha256(str(vocab_size).encode())
    for update in updates:
        tensors, token_ids = update.tensors(), update.tokens and update.tokens.ids
        forms = [None if t is None else (t.shape, t.dtype) for t in tensors]
        digest.update(
            repr((update.pieces, update.scale, update.subtracts, token_ids, forms)).encode()
        )
        for tensor in tensors:
            if tensor is not None:
                digest.update(np.ascontiguousarray(bits(tensor)).data)
    return digest.hexdigest()
