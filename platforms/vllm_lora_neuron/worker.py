"""The Neuron worker."""

import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import Adapter, Request
from vllm_lora.runtime.sampling.sampler import Sampler
from vllm_lora.step import Capacity, SequenceResult, SequenceStep, Step, StepResult
from vllm_lora_kernels.transfers import Transfers
from vllm_lora_neuron.compiled import Rows
from vllm_lora_neuron.loading import Loader


class NeuronWorker:
    """Runs the scheduler's steps on a compiled model. A sequence's one block is its KV slot."""

    def __init__(self, loader: Loader, logprobs_mode: str) -> None:
        self._loader = loader
        self._sampler = Sampler(logprobs_mode, Transfers(torch.device("cpu")))
        self._staging = tempfile.TemporaryDirectory(prefix="vllm-lora-neuron-")

    def load(self) -> Capacity:
        self._model, self._vocabularies = self._loader.load(Path(self._staging.name))
        slots, context = self._loader.settings.num_slots, self._loader.max_model_len
        return Capacity(
            block_size=context,
            num_blocks=slots,
            max_num_seqs=slots,
            # Never binding: the SDK writes into the slot of a sequence that a decode leaves out.
            max_num_batched_tokens=slots * context,
            max_prefill_tokens=self._model.longest_prompt,
            loads_adapters=False,
            chunks_prefill=False,
            mixes_prefill_and_decode=False,
            shares_blocks=False,
            searches_beams=True,
        )

    def check_request(self, request: Request) -> None:
        self._model.sampling.check(request.rules)
        if request.lora_scale != 1:
            raise VLLMValidationError(
                "lora_scale is not supported on Neuron, where scales are fixed at start-up. "
                "Preregister a copy of the adapter with its lora_alpha multiplied.",
                parameter="lora_scale",
            )
        if problem := self._why_too_long(len(request.prompt_token_ids)):
            raise VLLMValidationError(problem, parameter="prompt")
        search = request.rules.beam_search
        longest = len(request.prompt_token_ids) + request.max_tokens
        if search and search.beam_width > 1 and (problem := self._why_too_long(longest - 1)):
            raise VLLMValidationError(
                f"On Neuron, beam search runs each new beam as a prompt. {problem}",
                parameter="max_tokens",
            )

    def prepare(self, adapter: Adapter) -> bool:
        return True

    def evict(self, digest: str) -> None:
        """Do nothing: all adapters stay on the device."""

    @torch.no_grad()
    def execute(self, step: Step) -> StepResult:
        results = {sequence.sequence_id: SequenceResult() for sequence in step.sequences}
        for sequence in [sequence for sequence in step.sequences if sequence.start == 0]:
            # After a step that broke off, a sequence's output so far is part of its prompt.
            results[sequence.sequence_id].error = self._why_too_long(sequence.stop)
            if not results[sequence.sequence_id].error:
                self._run([sequence], results)  # The SDK runs prompts one at a time anyway.
        if decoding := [sequence for sequence in step.sequences if sequence.start > 0]:
            # In a full batch, NxDI gives row i the cache and the adapter of slot i.
            self._run(sorted(decoding, key=lambda sequence: sequence.block_table[0]), results)
        return StepResult(results)

    def close(self) -> None:
        self._staging.cleanup()

    def _run(self, sequences: list[SequenceStep], results: dict[int, SequenceResult]) -> None:
        sampling = [self._model.sampling.device_settings(s.rules.params) for s in sequences]
        token_ids, positions = zip(*map(self._inputs, sequences), strict=True)
        output = self._model.run(
            Rows(
                token_ids=torch.tensor(token_ids),
                positions=torch.tensor(positions),
                slots=torch.tensor([s.block_table[0] for s in sequences]),
                adapters=[sequence.adapter for sequence in sequences],
                sampling=torch.tensor(sampling, dtype=torch.float32),
            )
        )
        if output.token_ids is not None:
            for sequence, tokens in zip(sequences, output.token_ids, strict=True):
                results[sequence.sequence_id].token_ids = tokens
            return
        assert output.logits is not None
        by_table: dict[str | None, list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            by_table[self._table_of(sequence)].append(row)
        for table, rows in by_table.items():
            logits = output.logits[rows, self._vocabularies[table]]
            own = [sequences[row] for row in rows]
            self._sampler.sample(logits.float(), own, [results[s.sequence_id] for s in own])()

    def _inputs(self, sequence: SequenceStep) -> tuple[list[int], list[int]]:
        """A sequence's token ids, as the SDK numbers them, and their positions."""
        # A draft's accepted tokens are in the cache already, so a decode feeds only the last.
        positions = list(range(sequence.stop)) if sequence.start == 0 else [sequence.stop - 1]
        if sequence.stop == 1:  # Equal columns give equal logits, whichever one the SDK reads.
            positions *= self._model.lone_token_width
        offset = self._vocabularies[self._table_of(sequence)].start
        return [sequence.token_ids[position] + offset for position in positions], positions

    def _table_of(self, sequence: SequenceStep) -> str | None:
        return sequence.adapter if sequence.adapter in self._vocabularies else None

    def _why_too_long(self, num_tokens: int) -> str | None:
        if num_tokens <= self._model.longest_prompt:
            return None
        return (
            f"The prompt is too long ({num_tokens} tokens): the model was compiled for prompts of "
            f"{self._model.longest_prompt}. Raise max_context_length or context_encoding_buckets "
            "in override_neuron_config."
        )
