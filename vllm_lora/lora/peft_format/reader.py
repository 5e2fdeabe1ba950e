"""Read an adapter's files, and work out what PEFT would make of them on this model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_lora.lora.pacing import paced
from vllm_lora.lora.peft_format import vocabulary
from vllm_lora.lora.peft_format.checked import CheckedAdapter, Update, digest_of
from vllm_lora.lora.peft_format.files import AdapterFiles, SizeLimit
from vllm_lora.lora.peft_format.keys import Namings
from vllm_lora.lora.peft_format.matching import MISMATCH, Matcher
from vllm_lora.lora.peft_format.peft_config import CONVERT
from vllm_lora.lora.peft_format.tensor_file import read_tensors
from vllm_lora.model_loader.base_weights import BaseWeights
from vllm_lora.models.causal_lm import CausalLM


class AdapterReader:
    """Reads adapters for one model. Every tensor in a file is used, or the read fails naming it."""

    def __init__(
        self, model: CausalLM, base: BaseWeights, dtype: torch.dtype | None, max_rank: int | None
    ) -> None:
        self._namings = Namings(model.module_specs(), model.older_names(), model.backbone)
        self._default_targets = model.default_lora_targets
        self._base, self._dtype, self._max_rank = base, dtype, max_rank

    def read(
        self, files: AdapterFiles, settings: Mapping[str, Any], limit: SizeLimit
    ) -> CheckedAdapter:
        tensors = read_tensors(files.weights, self._dtype, limit)
        matcher = Matcher(settings, tensors, self._namings, self._default_targets)
        updates = self._updates(matcher)
        matcher.finish()
        sides = updates[matcher.naming.embedding], updates[matcher.naming.head]
        extended_to = None
        if path := files.new_embeddings():
            added = read_tensors(path, self._dtype, limit)
            extended_to = vocabulary.add_new_embeddings(*sides, added, self._base.is_tied)
        vocab_size = vocabulary.settle_size(*sides, matcher.vocab_sizes, extended_to)
        is_resized = vocab_size != sides[1].spec.out_features
        updates = {
            name: update
            for name, update in updates.items()
            if any(t is not None for t in update.tensors()) or (is_resized and update is sides[1])
        }
        self._check_ranks(updates)
        digest = digest_of(vocab_size, paced(updates.values()))
        return CheckedAdapter(matcher.config, updates, vocab_size, digest, matcher.absent_targets)

    def _updates(self, matcher: Matcher) -> dict[str, Update]:
        config, naming = matcher.config, matcher.naming
        sides = naming.embedding, naming.head
        # Under ensure_weight_tying the config names one side, and the file holds both.
        ties_copies = config.ties_copies and self._base.is_tied
        ties_lora = config.ties_lora and self._base.is_tied
        updates, base_weights = {}, {}
        for module, (spec, _) in paced(naming.modules.items()):
            is_side = module in sides
            is_targeted = spec.kind != "norm" and config.targets(module, spec.kind == "linear")
            is_targeted = is_targeted or (is_side and ties_lora)
            is_copied = config.saves(module) or (is_side and ties_copies)
            if is_side or is_targeted or is_copied or matcher.has_tensors(module):
                updates[module] = matcher.update(module, is_targeted, is_copied)
                base_weights[module] = matcher.base_weight(module)
        embedding, head = (updates[side] for side in sides)
        if ties_copies:
            embedding.weight = head.weight = vocabulary.shared_weight(embedding.weight, head.weight)
        if ties_lora and (embedding.rank or head.rank):
            vocabulary.require_tied("factors", embedding.a, _transpose(head.b))
            vocabulary.require_tied("factors", embedding.b, _transpose(head.a))
        if any(base_weights[side] is not None for side in sides) and self._base.is_tied:
            shared = vocabulary.shared_weight(*(base_weights[side] for side in sides))
            base_weights |= dict.fromkeys(sides, shared)
        for module, update in updates.items():
            if update.weight is None:
                update.weight = base_weights[module]
            # A saved weight overwrites the one that the initialisation changed.
            if update.a is not None and update.weight is None and update.spec.kind != "embedding":
                update.subtracts = config.subtracts
        if head.subtracts and self._base.is_tied:
            raise ValueError(
                f"init_lora_weights={head.subtracts!r} on a tied head is not supported, as it "
                f"changes the embedding too. {CONVERT}"
            )
        self._add_trainable_tokens(matcher, updates)
        return updates

    def _add_trainable_tokens(self, matcher: Matcher, updates: Mapping[str, Update]) -> None:
        embedding, head = matcher.naming.embedding, matcher.naming.head
        wanted = matcher.config.trainable_tokens(list(matcher.naming.modules), embedding)
        ids = wanted.get(embedding)
        follows = ids is not None and wanted.get(head, ids) == ids and self._base.is_tied
        for module, own_ids in wanted.items():
            if not (follows and module == head):
                updates[module].tokens = matcher.tokens(module, own_ids, is_needed=True)
        if follows and (shared := updates[embedding].tokens):
            if matcher.config.saves(head):
                raise ValueError(
                    f"trainable tokens reach the tied {head}, which is also in modules_to_save. "
                    "PEFT cannot run that either"
                )
            if again := matcher.tokens(head, shared.ids, is_needed=False):
                vocabulary.require_tied("token rows", shared.rows, again.rows)
            updates[head].tokens = shared

    def _check_ranks(self, updates: Mapping[str, Update]) -> None:
        if not any(update.rank for update in updates.values()):
            raise ValueError(f"target_modules names no module that has LoRA tensors: {MISMATCH}")
        for module, update in updates.items():
            if update.subtracts and update.rank // 2 > min(update.spec.weight_shape):
                raise ValueError(f"{module} is too small for {update.subtracts} at its rank")
        module, update = max(updates.items(), key=lambda item: item[1].rank)
        if self._max_rank is not None and update.rank > self._max_rank:
            doubled = f" (twice r, for {update.subtracts})" if update.subtracts else ""
            raise ValueError(
                f"{module} has rank {update.rank}{doubled}, above max_lora_rank={self._max_rank}. "
                "Raise max_lora_rank or leave it unset"
            )


def _transpose(matrix: Tensor | None) -> Tensor | None:
    return None if matrix is None else matrix.T
