"""An adapter's embedding and head: what tying makes them share, and how many tokens they have."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_lora.lora.peft_format.checked import Tokens, Update
from vllm_lora.lora.peft_format.tensor_file import same_values

_SIDES = "input_embeddings", "output_embeddings"


def shared_weight(embedding: Tensor | None, head: Tensor | None) -> Tensor | None:
    """The one matrix of a tied embedding and head, which the file may hold once or twice."""
    if embedding is not None and head is not None:
        require_tied("weights", embedding, head)
    return head if embedding is None else embedding


def require_tied(what: str, of_embedding: Tensor | None, of_head: Tensor | None) -> None:
    if of_embedding is None or of_head is None or not same_values(of_embedding, of_head):
        raise ValueError(
            f"the embedding and the head are tied, but their saved {what} differ, so PEFT's result "
            "would depend on the order of loading. Use the untied base model that it was trained on"
        )


def add_new_embeddings(
    embedding: Update, head: Update, tensors: Mapping[str, Tensor], is_tied: bool
) -> int:
    """Add vLLM's new_embeddings, rows after the base vocabulary, and return the new size."""
    base_size, width = embedding.spec.weight_shape
    if is_tied and len(tensors) == 1 and tensors.keys() <= set(_SIDES):
        tensors = dict.fromkeys(_SIDES, *tensors.values())
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    count = (*shapes.get(_SIDES[0], ()), 0)[0]
    if not count or shapes != dict.fromkeys(_SIDES, (count, width)):
        raise ValueError(
            f"new_embeddings must hold {' and '.join(_SIDES)}, each of shape (new tokens, "
            f"{width}), but holds {shapes}"
        )
    for update, side in zip((embedding, head), _SIDES, strict=True):
        ids, rows = list(range(base_size, base_size + count)), tensors[side]
        if trained := update.tokens:  # These win where both give a row.
            kept = [index for index, token in enumerate(ids) if token not in trained.ids]
            ids, rows = [ids[i] for i in kept] + trained.ids, torch.cat([rows[kept], trained.rows])
        update.tokens = Tokens(ids, rows)
    return base_size + count


def settle_size(
    embedding: Update, head: Update, implied: Mapping[str, int], extended_to: int | None
) -> int:
    """The adapter's vocabulary size. `implied` is the size of each tensor that has one, and
    `extended_to` what new_embeddings gives. Such an adapter's other tensors may stop at the base
    vocabulary, and count as zero beyond it."""
    base_size = head.spec.out_features
    trained = [max(side.tokens.ids) + 1 for side in (embedding, head) if side.tokens]
    size = extended_to or max(implied.values(), default=max([base_size, *trained]))
    for key, own_size in implied.items():
        may_stop_short = extended_to and "lora_magnitude_vector" not in key
        if own_size != size and not (may_stop_short and own_size == base_size):
            raise ValueError(
                f"tensor {key!r} is for a vocabulary of {own_size} tokens, but others are for "
                f"{size}. Save the adapter again after resizing the vocabulary"
            )
    if max(trained, default=0) > size:
        raise ValueError(f"trainable_token_indices reach past the vocabulary of {size} tokens")
    for side in embedding, head:
        supplied = base_size if side.weight is None else len(side.weight)
        supplied += sum(token >= supplied for token in side.tokens.ids) if side.tokens else 0
        lacks_bias = side.spec.has_bias and side.bias is None and not extended_to
        if size > base_size and (supplied < size or lacks_bias):
            raise ValueError(
                f"it was trained with a resized vocabulary, of {size} tokens against the model's "
                f"{base_size}, but holds no {'rows' if supplied < size else 'bias'} for the new "
                f"tokens in {side.pieces[0]}. Add that module to modules_to_save, or save with "
                "save_embedding_layers=True"
            )
    return size
