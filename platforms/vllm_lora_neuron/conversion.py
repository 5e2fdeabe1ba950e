"""Turn an adapter into what NxDI can apply: bare factors on the projections, and whole tables."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from vllm_lora.layers.overrides import HEAD
from vllm_lora.lora.packing.derive import Derived, derive, resized
from vllm_lora.lora.peft_format.checked import CheckedAdapter
from vllm_lora.model_loader.base_weights import BaseWeights

EMBEDDING, _FINAL_NORM = "model.embed_tokens", "model.norm"
# Every adapter is padded to the highest rank among them, so an unasked-for one must stay modest.
_DEFAULT_MAX_ADDED_RANK = 256


class Factors(NamedTuple):
    """A module's LoRA factors, with the scale folded in: they add x Aᵀ Bᵀ."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]


class Tables(NamedTuple):
    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor


class Converted(NamedTuple):
    factors: dict[str, Factors]  # By the module's name in the checkpoint.
    tables: Tables | None  # None where the base model's serve.


class Converter:
    """Converts adapters for NxDI exactly, or raises a `ValueError` that names the feature."""

    def __init__(self, base: BaseWeights, dtype: torch.dtype, max_rank: int | None) -> None:
        self._base, self._dtype, self._max_rank = base, dtype, max_rank

    def convert(self, checked: CheckedAdapter) -> Converted:
        if any(update.magnitude is not None for update in checked.updates.values()):
            _refuse("DoRA (use_dora)")
        factors, outer, is_resized = {}, {}, False
        for update in checked.updates.values():
            [name] = update.pieces
            size = checked.vocab_size if name in (EMBEDDING, HEAD) else None
            module = derive(name, update, self._base, size)
            if module.lora_bias is not None and module.lora_bias.any():
                _refuse(f"lora_bias, which {name} has")
            if module.bias is not None:
                _refuse(f"a trained bias (bias or modules_to_save), which {name} has")
            is_resized |= name == HEAD and size != update.spec.out_features
            if all(part is None for part in (module.a, module.rows, module.norm_weight)):
                continue
            if name in (EMBEDDING, HEAD, _FINAL_NORM):
                outer[name] = module
            elif module.norm_weight is not None:
                _refuse(f"a saved norm (modules_to_save), which {name} is")
            else:
                factors[name] = self._factors(name, module)
        tables = self._tables(outer, checked.vocab_size) if outer or is_resized else None
        return Converted(factors, tables)

    def _factors(self, name: str, module: Derived) -> Factors:
        terms = []
        if module.a is not None and module.b is not None:
            terms.append((module.a.float(), module.b.float() * module.update.scale))
        if module.rows:  # Replacing a row of the weight is an update of rank 1.
            ids, rows = module.rows
            rank, limit = module.update.rank + len(ids), self._max_rank or _DEFAULT_MAX_ADDED_RANK
            if rank > limit:
                raise ValueError(
                    f"its own weights for {name} (modules_to_save or trainable_token_indices) "
                    f"would be LoRA of rank {rank} on Neuron, above {limit}. Raise max_lora_rank, "
                    "at a cost to every adapter, or use device='cuda' or 'cpu'"
                )
            places = torch.nn.functional.one_hot(ids, module.update.spec.out_features).T.float()
            terms.append((rows.float() - self._base.weight((name,))[ids].float(), places))
        a, b = zip(*terms, strict=True)
        return Factors(self._rounded(name, torch.cat(a)), self._rounded(name, torch.cat(b, dim=1)))

    def _tables(self, modules: dict[str, Derived], size: int) -> Tables:
        embedding, head = (self._merged(n, modules.get(n), size) for n in (EMBEDDING, HEAD))
        if norm := modules.get(_FINAL_NORM):  # Only the head reads its output.
            assert norm.norm_weight is not None
            original = self._base.weight((_FINAL_NORM,)).float()
            ratio = (norm.norm_weight / original).where(norm.norm_weight != original, 1)
            if not ratio.isfinite().all():
                _refuse(f"a saved {_FINAL_NORM} (modules_to_save) where the model's has zeros")
            head *= ratio
        return Tables(self._rounded(EMBEDDING, embedding), self._rounded(HEAD, head))

    def _merged(self, name: str, module: Derived | None, size: int) -> Tensor:
        table = resized(self._base.weight((name,)), size).to(torch.float32, copy=True)
        if module and module.rows:
            ids, rows = module.rows
            table[ids] = rows.float()
        if module and module.a is not None and module.b is not None:
            left, right = (module.a.T, module.b.T) if name == EMBEDDING else (module.b, module.a)
            table.addmm_(left.float() * module.update.scale, right.float())
        return table

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        rounded = tensor.to(self._dtype)
        if not rounded.isfinite().all():
            raise ValueError(f"its update of {name} overflows {self._dtype}. Use dtype='bfloat16'")
        return rounded


def _refuse(feature: str) -> NoReturn:
    raise ValueError(
        f"NxD Inference cannot apply {feature}. Use device='cuda' or 'cpu', or merge the adapter "
        "into a model of its own"
    )
