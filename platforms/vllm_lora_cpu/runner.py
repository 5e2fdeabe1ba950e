"""Run one step through the model and the sampler."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_lora.models.batch import Batch
from vllm_lora.models.layers import CausalLM
from vllm_lora.runtime import batching
from vllm_lora.runtime.sampler import Sampler
from vllm_lora.step import SequenceResult, SequenceStep, Step
from vllm_lora_kernels.ops import KVCache, LoraWeights, Ops

# Prompt positions scored at a time: each needs a row of logits as wide as the vocabulary.
_SCORING_ROWS = 96


class CpuModelRunner:
    def __init__(
        self, model: CausalLM, ops: Ops, caches: list[KVCache], block_size: int, sampler: Sampler
    ) -> None:
        self._model, self._ops, self._caches = model, ops, caches
        self._block_size, self._sampler = block_size, sampler

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def run(self, step: Step, adapters: Mapping[str, LoraWeights]) -> dict[int, SequenceResult]:
        self._copy_blocks(step.copies)
        sequences = batching.group_by_adapter(step.sequences)
        layout = batching.paged_layout(sequences, self._block_size)
        batch = Batch(
            token_ids=torch.tensor(batching.flat_token_ids(sequences)),
            positions=torch.from_numpy(layout.positions),
            ops=self._ops,
            kv_caches=self._caches,
            attention_plan=self._ops.plan_attention(layout),
            lora_plan=self._ops.plan_lora(batching.lora_segments(sequences, adapters)),
        )
        hidden = self._model(batch)

        results = {sequence.sequence_id: SequenceResult() for sequence in sequences}
        sampling, last_rows = [], []
        for sequence, first_row in zip(sequences, layout.query_starts.tolist(), strict=False):
            if sequence.scored_positions:
                self._score_prompt(
                    hidden[first_row:], batch, sequence, results[sequence.sequence_id]
                )
            if sequence.samples:
                sampling.append(sequence)
                last_rows.append(first_row + sequence.stop - sequence.start - 1)
        if sampling:
            logits = self._model.lm_head(hidden[last_rows], batch)
            self._sampler.sample(logits, sampling, [results[s.sequence_id] for s in sampling])
        return results

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = torch.tensor(copies).T
            for cache in self._caches:
                for blocks in cache:
                    blocks[targets] = blocks[sources]

    def _score_prompt(
        self, hidden: Tensor, batch: Batch, sequence: SequenceStep, result: SequenceResult
    ) -> None:
        """`hidden` starts at the sequence's first row."""
        positions, count = sequence.scored_positions, sequence.rules.params.prompt_logprobs or 0
        for start in positions[::_SCORING_ROWS]:
            stop = min(start + _SCORING_ROWS, positions.stop)
            logits = self._model.lm_head(
                hidden[start - sequence.start : stop - sequence.start], batch
            )
            self._sampler.score_prompt(
                logits, sequence.token_ids[start + 1 : stop + 1], count, result
            )
