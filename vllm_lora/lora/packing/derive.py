"""What DoRA, PiSSA, OLoRA and saved modules derive from the base model's whole weights."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vllm_lora.lora.peft_format.checked import Update
from vllm_lora.lora.peft_format.tensor_file import same_values
from vllm_lora.model_loader.base_weights import BaseWeights

_COMPARED_ROWS = 4096
_BLOCK_VALUES = 2**24  # Of W, widened at a time.


class Derived(NamedTuple):
    """One module's update, ready to pack, without what merely equals the base model's."""

    update: Update
    a: Tensor | None
    b: Tensor | None
    rows: tuple[Tensor, Tensor] | None  # Ascending ids, and the weight's rows for them.
    gain: Tensor | None
    gain_terms: Tensor | None
    bias: Tensor | None
    lora_bias: Tensor | None  # Times the module's scale.
    norm_weight: Tensor | None


def derive(name: str, update: Update, base: BaseWeights, vocab_size: int | None) -> Derived:
    """Finish one module's update. `vocab_size` is given for the token embedding and the head."""
    spec, a, b = update.spec, update.a, update.b
    is_embedding = spec.kind == "embedding"
    num_rows = vocab_size or (spec.in_features if is_embedding else spec.out_features)
    num_outputs = spec.out_features if is_embedding else num_rows
    gain = gain_terms = None
    if a is not None and b is not None:
        a, b = resized(a.T, num_rows).T if is_embedding else a, resized(b, num_outputs)
        if update.subtracts:
            a, b = _with_initial_update(update, a, b, base)
        if update.magnitude is not None:
            table = _with_tokens(update, _table(update, base, num_rows))
            gain, gain_terms = dora_gain(
                table.T if is_embedding else table, a, b, update.scale, update.magnitude
            )
            if not (gain.isfinite().all() and gain_terms.isfinite().all()):
                raise ValueError(f"DoRA's norm of a row of {name} is zero, or is not finite")
    bias = _unless_base(update.bias, "bias", update, base)
    if spec.has_bias and num_outputs != spec.out_features:
        bias = resized(base.bias(update.pieces) if bias is None else bias, num_outputs)
    lora_bias, rows, norm_weight = update.lora_bias, None, None
    if lora_bias is not None:
        lora_bias = resized(lora_bias.float() * update.scale, num_outputs)
    if spec.kind != "norm":
        rows = _own_rows(update, base, num_rows)
    elif (own := _unless_base(update.weight, "weight", update, base)) is not None:
        norm_weight = own.float() + spec.weight_offset
    return Derived(update, a, b, rows, gain, gain_terms, bias, lora_bias, norm_weight)


def _with_initial_update(
    update: Update, a: Tensor, b: Tensor, base: BaseWeights
) -> tuple[Tensor, Tensor]:
    """Factors of twice the rank, which also take the initial update out. A request's scale
    acts on both halves, so 0 gives the base model."""
    assert update.subtracts
    recipe, known = (update.subtracts, *b.shape), base.factors.get(update.pieces)
    if known is None or known[0] != recipe:
        factors = initial_update(update.subtracts, _table(update, base, len(b)), len(a))
        known = base.factors[update.pieces] = recipe, *factors
    _, first_a, first_b = known
    if update.subtracts == "pissa":  # Unlike OLoRA's, it does not depend on the module's scale.
        if not update.scale:
            raise ValueError("lora_alpha is 0, and PiSSA divides by it")
        first_b = first_b / update.scale
    return torch.cat([a.float(), first_a]), torch.cat([b.float(), -first_b], dim=1)


def _own_rows(update: Update, base: BaseWeights, num_rows: int) -> tuple[Tensor, Tensor] | None:
    """The rows that differ from the base model's. PEFT saves whole tables, often unchanged."""
    if update.weight is None:
        if update.tokens is None:
            return None
        ids, order = torch.tensor(update.tokens.ids, device="cpu").sort()
        return ids, update.tokens.rows[order]
    table = _with_tokens(update, _table(update, base, num_rows))
    differs = torch.ones(num_rows, dtype=torch.bool, device="cpu")
    if base.is_known:
        original = _by_rows(update, base.weight(update.pieces))[:num_rows]
        for start in range(0, len(original), _COMPARED_ROWS):
            block = slice(start, min(start + _COMPARED_ROWS, len(original)))
            differs[block] = (table[block] != original[block]).any(dim=1)
    ids = differs.nonzero()[:, 0]
    if 2 * len(ids) > num_rows:  # A whole table needs no scatter, and can spare the base product.
        return torch.arange(num_rows, device="cpu"), table
    return (ids, table[ids]) if len(ids) else None


def _table(update: Update, base: BaseWeights, num_rows: int) -> Tensor:
    """The weight in force, with a row for each output, or for each of an embedding's tokens."""
    weight = base.weight(update.pieces) if update.weight is None else update.weight
    return resized(_by_rows(update, weight), num_rows)


def _by_rows(update: Update, weight: Tensor) -> Tensor:
    return weight.T if update.spec.kind == "linear" and update.spec.is_transposed else weight


def _with_tokens(update: Update, table: Tensor) -> Tensor:
    if update.tokens is None:
        return table
    ids, rows = update.tokens
    dtype = torch.promote_types(table.dtype, rows.dtype)
    return table.to(dtype, copy=True).index_copy_(
        0, torch.tensor(ids, device="cpu"), rows.to(dtype)
    )


def _unless_base(own: Tensor | None, role: str, update: Update, base: BaseWeights) -> Tensor | None:
    if own is None or not base.is_known:
        return own
    original = base.bias(update.pieces) if role == "bias" else base.weight(update.pieces)
    return None if same_values(own, original) else own


def resized(tensor: Tensor, num_rows: int) -> Tensor:
    """The tensor with `num_rows` rows: cut short, or filled up with zeros."""
    missing = num_rows - tensor.shape[0]
    return functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor


def initial_update(method: str, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The initial A₀ and B₀ of PiSSA or OLoRA, in fp32. Both take out of W its projection on `rank`
    orthonormal columns: QR's for OLoRA, and the leading singular vectors for PiSSA."""
    if method == "olora":
        b = torch.linalg.qr(weight[:, :rank].float()).Q
    elif len(weight) > weight.shape[1]:
        a, b = initial_update(method, weight.T, rank)
        return b.T, a.T
    else:  # The eigenvectors of the smaller Gram matrix take a fraction of a full SVD's time.
        wide = weight.double()
        b = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -rank:].float()
    return b.T @ weight.float(), b


def dora_gain(
    weight: Tensor, a: Tensor, b: Tensor, scale: float, magnitude: Tensor
) -> tuple[Tensor, Tensor]:
    """DoRA's gain g = m / ‖V‖ by rows, for V = W + scale B A. With it, p and q such that a
    request's λ makes the squared norm ‖V‖² (1 + p (λ - 1) + q (λ - 1)²)."""
    a, b = a.float(), b.double() * scale
    squares, projections = [], []
    for block in weight.split(max(_BLOCK_VALUES // weight.shape[1], 1)):
        block = block.float()
        squares.append(block.square().sum(dim=1))
        projections.append(block @ a.T)
    gram = a.double() @ a.double().T
    w_on_a = torch.cat(projections).double()
    v_on_a = w_on_a + b @ gram
    norms = torch.cat(squares) + ((w_on_a + v_on_a) * b).sum(dim=1)
    p, q = 2 * (v_on_a * b).sum(dim=1), (b @ gram * b).sum(dim=1)
    return (magnitude / norms.sqrt()).float(), (torch.stack([p, q]) / norms).float()
