"""Lay a checked adapter out in one buffer: LoRA factors for the kernels, then all the rest."""

import logging
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from vllm_lora.layers.overrides import HEAD, LayerOverride, LowRank, ModelOverrides, Rows
from vllm_lora.lora.pacing import paced
from vllm_lora.lora.packing.derive import Derived, derive
from vllm_lora.lora.peft_format.checked import CheckedAdapter
from vllm_lora.lora.peft_format.peft_config import CONVERT
from vllm_lora.lora.peft_format.tensor_file import bits, same_values
from vllm_lora.model_loader.base_weights import BaseWeights
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora_kernels.memory import allocate
from vllm_lora_kernels.ops import LoraWeights, Stored, Vectors

logger = logging.getLogger(__name__)
_ALIGN_BYTES = 256  # As a GPU's allocator gives, which its libraries' fastest paths expect.


class Buffer:
    """An adapter's one allocation. Tensors are only listed until `join` copies each once."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._tensors: list[tuple[Stored, Tensor]] = []
        self._size = 0

    @property
    def num_bytes(self) -> int:
        return -(-self._size // 4) * 4

    def append(self, tensor: Tensor) -> Stored:
        """Add a factor as kernels read it: in the buffer's type, directly after the last one."""
        return self._place(tensor, self._size, self.dtype)

    def add(self, tensor: Tensor, dtype: torch.dtype) -> Stored:
        return self._place(tensor, _aligned(self._size), dtype)

    def join(self) -> Tensor:
        raw = allocate(self.num_bytes)
        memory = raw.numpy()
        for stored, tensor in paced(self._tensors):
            converted = tensor if tensor.dtype == stored.dtype else tensor.to(stored.dtype)
            values = bits(converted) if converted.is_floating_point() else converted.numpy()
            np.ndarray(values.shape, values.dtype, memory, stored.start)[...] = values
        return raw.view(self.dtype)

    def _place(self, tensor: Tensor, start: int, dtype: torch.dtype) -> Stored:
        stored = Stored(start, tuple(tensor.shape), dtype)
        self._tensors.append((stored, tensor))
        self._size = stored.stop
        return stored


class Packer:
    """Packs checked adapters. `dtype` is that of all matrices, or None to keep the file's."""

    def __init__(self, model: CausalLM, base: BaseWeights, dtype: torch.dtype | None) -> None:
        self._base, self._dtype, self._specs = base, dtype, model.module_specs()
        self._kernel_modules = {name: index for index, name in enumerate(model.linear_modules())}
        self._vocabulary_layers = model.token_embedding, HEAD
        self._layers: dict[str, list[str]] = defaultdict(list)
        for name, spec in self._specs.items():
            self._layers[spec.layer].append(name)

    def pack(self, checked: CheckedAdapter) -> LoraWeights:
        if any(update.subtracts == "pissa" for update in checked.updates.values()):
            logger.warning("Factorising base weights for PiSSA, which is slow. %s.", CONVERT)
        by_layer: dict[str, list[Derived]] = defaultdict(list)
        for name, update in paced(checked.updates.items()):
            layer = update.spec.layer
            size = checked.vocab_size if layer in self._vocabulary_layers else None
            by_layer[layer].append(derive(name, update, self._base, size))
        modules = [module for layer in by_layer.values() for module in layer]
        buffer = Buffer(self._type_for([f for m in modules for f in (m.a, m.b) if f is not None]))

        count = len(self._kernel_modules)
        offsets, ranks = np.zeros(count, np.int64), np.zeros(count, np.int64)
        scales = np.zeros(count, np.float32)
        for update, a, b, *_ in paced(filter(_suits_the_kernels, modules)):
            assert a is not None and b is not None
            for piece in update.pieces:
                index, spec = self._kernel_modules[piece], self._specs[piece]
                own_b = b.narrow(0, spec.first_output - update.spec.first_output, spec.out_features)
                offsets[index] = buffer.append(a).start // buffer.dtype.itemsize
                buffer.append(own_b.T)
                ranks[index], scales[index] = len(a), update.scale

        layers, tables = {}, _Tables(buffer)
        for path, members in paced(by_layer.items()):
            terms = [term for member in members for term in _own_low_ranks(member, buffer)]
            override = self._override(path, members, buffer, tables)._replace(
                low_ranks=tuple(terms)
            )
            if override != LayerOverride() or (path == HEAD and self._is_resized(checked)):
                layers[path] = override
        specs = self._specs.values()
        overrides = ModelOverrides.of(layers, checked.vocab_size, specs) if layers else None
        return LoraWeights(buffer.join(), offsets, ranks, scales, overrides)

    def _override(
        self, path: str, members: list[Derived], buffer: Buffer, tables: "_Tables"
    ) -> LayerOverride:
        vectors = {}
        for field in Vectors._fields:
            if any(getattr(member, field) is not None for member in members):
                vectors[field] = buffer.add(self._across(path, members, field), torch.float32)
        replaced = [(m.update.spec.first_output, *m.rows) for m in members if m.rows]
        if not replaced:
            return LayerOverride(**vectors)  # type: ignore[arg-type]
        ids = torch.cat([first + ids for first, ids, _ in replaced])
        matrices = [values for *_, values in replaced]
        values = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        return LayerOverride(tables.add(ids, values, self._type_for(matrices)), **vectors)  # type: ignore[arg-type]

    def _across(self, path: str, members: list[Derived], field: str) -> Tensor:
        """Join a vector over a fused layer's modules, with neutral values for those that lack
        it."""
        own = {m.update.pieces: getattr(m, field) for m in members if getattr(m, field) is not None}
        starting = {pieces[0]: vector for pieces, vector in own.items()}
        covered = {piece for pieces in own for piece in pieces}
        vectors, like = [], next(iter(own.values()))
        for name in self._layers[path]:
            if name in starting:
                vectors.append(starting[name])
            elif name not in covered and field == "bias":
                vectors.append(self._base.bias((name,)))
            elif name not in covered:
                shape = *like.shape[:-1], self._specs[name].out_features
                vectors.append(like.new_full(shape, field == "gain"))
        return torch.cat([vector.float() for vector in vectors], dim=-1)

    def _is_resized(self, checked: CheckedAdapter) -> bool:
        return checked.vocab_size != self._specs[HEAD].out_features

    def _type_for(self, matrices: list[Tensor]) -> torch.dtype:
        found = {matrix.dtype for matrix in matrices}
        return self._dtype or (found.pop() if len(found) == 1 else torch.float32)


class _Tables:
    """The buffer's replaced weight rows. A tied embedding and head keep one copy of theirs."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._first: tuple[Tensor, Tensor, Rows] | None = None

    def add(self, ids: Tensor, values: Tensor, dtype: torch.dtype) -> Rows:
        if self._first and all(map(same_values, self._first[:2], (ids, values))):
            return self._first[2]
        is_consecutive = ids[-1] - ids[0] == len(ids) - 1
        stored = self._buffer.add(ids, torch.int64), self._buffer.add(values, dtype)
        rows = Rows(*stored, int(ids[0]) if is_consecutive else None)
        self._first = self._first or (ids, values, rows)
        return rows


def _suits_the_kernels(module: Derived) -> bool:
    """Whether the LoRA kernels serve a module. Replaced rows would overwrite what they add."""
    return module.a is not None and module.update.spec.kind == "linear" and not module.rows


def _own_low_ranks(module: Derived, buffer: Buffer) -> list[LowRank]:
    """The LoRA terms of a module that its layer applies, in place of the kernels."""
    update, a, b = module[:3]
    if a is None or b is None or _suits_the_kernels(module):
        return []
    a = a.T if update.spec.kind == "embedding" else a
    stored = buffer.add(a, buffer.dtype), buffer.add(b.T, buffer.dtype)
    return [LowRank(*stored, update.spec.first_output, update.scale)]


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // _ALIGN_BYTES) * _ALIGN_BYTES
