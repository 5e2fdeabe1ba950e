"""Run one step through the model and the sampler."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_lora.config import SamplingConfig
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.overrides import overriding_body
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.runtime import batching
from vllm_lora.runtime.kv_cache import PagedCache
from vllm_lora.runtime.sampling import verify
from vllm_lora.runtime.sampling.sampler import Sampler
from vllm_lora.step import SequenceResult, SequenceStep, Step
from vllm_lora_kernels.ops import Ops, PagedLayout, Segment
from vllm_lora_kernels.transfers import Transfers

# Prompt positions scored at a time: each needs a row of logits as wide as the vocabulary.
_SCORING_ROWS = 96


class ModelRunner:
    """Runs a step: queues all its work on the device, waits once, then reads the results."""

    def __init__(
        self,
        model: CausalLM,
        ops: Ops,
        cache: PagedCache,
        transfers: Transfers,
        sampling: SamplingConfig,
        replayer: Callable[..., Tensor] | None = None,
    ) -> None:
        self._replayer = replayer
        self._model, self._ops, self._cache, self._transfers = model, ops, cache, transfers
        self._sampler = Sampler(sampling.logprobs_mode, transfers)

    @torch.inference_mode()
    def run(self, step: Step, adapters: Mapping[str, Any]) -> dict[int, SequenceResult]:
        results = {sequence.sequence_id: SequenceResult() for sequence in step.sequences}
        try:
            with torch.autocast(self._transfers.device.type, enabled=False):
                readers = list(self._queue(step, adapters, results))
        finally:  # A step that breaks off must not go on using memory that the next one changes.
            self._transfers.wait()
        for read in readers:
            read()
        return results

    def _queue(
        self, step: Step, adapters: Mapping[str, Any], results: dict[int, SequenceResult]
    ) -> Iterator[Callable[[], None]]:
        """Queue the step; yields functions that fill in `results` once the device is done."""
        self._copy_blocks(step.copies)
        sequences = batching.group_by_adapter(step.sequences)
        layout = batching.paged_layout(sequences, self._cache.block_size)
        segments = batching.lora_segments(sequences, adapters)
        hidden = self._forward(batching.flat_token_ids(sequences), layout, segments)
        if not any(segment.weights.overrides for segment in segments):
            adapters = {}  # None of them can concern the head.
        sampling: list[SequenceStep] = []
        outcomes: list[SequenceResult] = []
        sampled_rows: list[int] = []
        verifiers = []
        for sequence, first_row in zip(sequences, layout.query_starts.tolist(), strict=False):
            result, end = results[sequence.sequence_id], first_row + sequence.stop - sequence.start
            if sequence.scored_positions:
                yield from self._score_prompt(hidden[first_row:], adapters, sequence, result)
            if sequence.num_guessed:
                places, found = verify.split(sequence)
                sampling += places
                outcomes += found
                sampled_rows += range(end - len(places), end)
                verifiers.append(partial(verify.accept_drafts, sequence, found, result))
            elif sequence.samples:
                sampling.append(sequence)
                outcomes.append(result)
                sampled_rows.append(end - 1)
        if sampling:
            if len(sampling) < len(hidden):
                hidden = hidden.index_select(0, self._transfers.send(sampled_rows))
            run = slice(0)
            for logits in self._logits(hidden, sampling, 1, adapters):
                run = slice(run.stop, run.stop + len(logits))
                yield self._sampler.sample(logits, sampling[run], outcomes[run])
        yield from verifiers

    def _logits(
        self,
        hidden: Tensor,
        sequences: list[SequenceStep],
        rows_each: int,
        adapters: Mapping[str, Any],
    ) -> list[Tensor]:
        segments = batching.lora_segments(sequences, adapters, rows_each) if adapters else []
        return self._model.lm_head(hidden, self._ops, segments)

    def _forward(
        self, token_ids: list[int], layout: PagedLayout, segments: list[Segment]
    ) -> Tensor:
        """The final hidden state of each row."""
        overridden = overriding_body(segments)
        with_vectors = [s for s in overridden if s.weights.overrides.has_own_vectors]
        batch = Batch(
            token_ids=self._transfers.send(token_ids),
            positions=self._transfers.send(layout.positions),
            ops=self._ops,
            kv_caches=self._cache.layers,
            attention_plan=self._ops.plan_attention(layout),
            lora_plan=self._ops.plan_lora(segments),
            vector_plan=self._ops.plan_vectors(with_vectors),
            overridden=overridden,
            has_own_vectors=bool(with_vectors),
            has_own_matrices=any(s.weights.overrides.has_own_matrices for s in overridden),
            replayer=self._replayer,
        )
        return batch.replay(self._model)

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = self._transfers.send(copies).T
            for layer in self._cache.layers:
                for blocks in layer:
                    blocks[targets] = blocks[sources]

    def _score_prompt(
        self,
        hidden: Tensor,
        adapters: Mapping[str, Any],
        sequence: SequenceStep,
        result: SequenceResult,
    ) -> Iterator[Callable[[], None]]:
        """Queue a sequence's `prompt_logprobs`. `hidden` starts at its first row."""
        positions, count = sequence.scored_positions, sequence.rules.params.prompt_logprobs or 0
        for start in positions[::_SCORING_ROWS]:
            stop = min(start + _SCORING_ROWS, positions.stop)
            rows = hidden[start - sequence.start : stop - sequence.start]
            for logits in self._logits(rows, [sequence], len(rows), adapters):
                yield self._sampler.score_prompt(
                    logits, sequence.token_ids[start + 1 : stop + 1], count, result
                )
