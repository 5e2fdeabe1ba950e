"""A request in flight: its samples, and the outputs made from them."""

import copy
from collections.abc import Iterator

from vllm_lora.core.sequence import Sequence
from vllm_lora.engine.outputs.completion import Completion
from vllm_lora.engine.outputs.detokenizer import Detokenizer
from vllm_lora.engine.outputs.places import add_leftover, as_reported, place_of
from vllm_lora.engine.outputs.stop_strings import StopStrings
from vllm_lora.logprobs import Logprob
from vllm_lora.outputs import RequestMetrics, RequestOutput
from vllm_lora.request import Request
from vllm_lora.sampling_params import RequestOutputKind
from vllm_lora.step import SequenceResult, TokenScore


class RequestState:
    def __init__(self, request: Request, sequence_ids: Iterator[int]) -> None:
        self.request = request
        self.metrics = RequestMetrics(request.arrival_time)
        params, prompt = request.rules.params, request.prompt_token_ids
        self.sequences = [
            Sequence(next(sequence_ids), request, index, prompt) for index in range(params.n)
        ]
        stop_strings = StopStrings(params.stop) if params.stop else None
        self._completions = [Completion(sequence, stop_strings) for sequence in self.sequences]
        self._first = self.sequences[0]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]  # Nothing predicts the first token.
            self._first.unscored = range(len(prompt) - 1)
            self._prompt_detokenizer = Detokenizer.of_prompt(request)
            if self._prompt_detokenizer:
                self._prompt_detokenizer.push(prompt[0])
        self._advanced: set[int] = set()  # Samples with news since the last output.

    def live_sequences(self) -> list[Sequence]:
        return [c.sequence for c in self._completions if c.finish_reason is None]

    def finish_reasons(self) -> list[str | None]:
        return [completion.finish_reason for completion in self._completions]

    def record(self, sequence: Sequence, result: SequenceResult, now: float) -> bool:
        """Add a step's tokens to a sample, and return whether its sequence has ended."""
        completion = self._completions[sequence.index]
        if self._prompt_logprobs is not None and result.prompt_scores:
            for scores in result.prompt_scores:
                self._prompt_logprobs.append(self._prompt_place(len(self._prompt_logprobs), scores))
            self._first.unscored = self._first.unscored[len(result.prompt_scores) :]
        for index, token_id in enumerate(result.token_ids):
            completion.append(token_id, result.scores[index] if result.scores else None)
            self._advanced.add(sequence.index)
            count_token(self.metrics, now)
            if completion.finish_reason:
                return True
        return False

    def break_off(self, finish_reason: str, cause: str | None = None) -> None:
        for sequence in self.live_sequences():
            completion = self._completions[sequence.index]
            completion.finish_reason, completion.stop_reason = finish_reason, cause
            self._advanced.add(sequence.index)

    def take_output(self, now: float) -> RequestOutput | None:
        """The output that the caller is due now, if any."""
        request, kind = self.request, self.request.rules.params.output_kind
        finished = all(completion.finish_reason for completion in self._completions)
        if not self._advanced or (kind is RequestOutputKind.FINAL_ONLY and not finished):
            return None
        only_new = kind is RequestOutputKind.DELTA
        indices = sorted(self._advanced) if only_new else range(len(self._completions))
        self._advanced.clear()
        if finished:
            self.metrics.finished_time = now
        prompt_logprobs = None
        if self._prompt_logprobs is not None and (finished or not self._first.unscored):
            prompt_logprobs = list(self._prompt_logprobs)
            if only_new:
                self._prompt_logprobs = None
        return RequestOutput(
            request_id=request.request_id,
            prompt=request.prompt,
            prompt_token_ids=list(request.prompt_token_ids),
            prompt_logprobs=prompt_logprobs,
            outputs=[self._completions[index].output(only_new) for index in indices],
            finished=finished,
            metrics=copy.copy(self.metrics),
            lora_request=request.lora_request,
            num_cached_tokens=self._first.num_cached_tokens or 0,
        )

    def _prompt_place(self, position: int, scores: list[TokenScore]) -> dict[int, Logprob]:
        prompt, detokenizer = self.request.prompt_token_ids, self._prompt_detokenizer
        place = place_of(scores, detokenizer)
        if detokenizer:
            detokenizer.push(prompt[position])
            if position == len(prompt) - 1:
                add_leftover(place, prompt[position], detokenizer.flush())
        return as_reported(place, self.request)


def count_token(metrics: RequestMetrics, now: float) -> None:
    metrics.first_token_time = metrics.first_token_time or now
    metrics.last_token_time = now
    metrics.num_generation_tokens += 1
