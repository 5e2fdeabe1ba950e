"""A beam search in flight: which beams go on, which have ended, and the output made from them."""

import copy
import heapq
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from vllm_lora.core.sequence import Sequence
from vllm_lora.engine.outputs.detokenizer import Detokenizer, add_leftover, as_logprobs
from vllm_lora.engine.outputs.request_state import count_token
from vllm_lora.logprobs import Logprob
from vllm_lora.outputs import CompletionOutput, RequestMetrics, RequestOutput
from vllm_lora.request import Request
from vllm_lora.step import SequenceResult, TokenScore


class _Beam(NamedTuple):
    logprob: float
    token_ids: tuple[int, ...]  # Without the prompt.
    candidates: tuple[list[TokenScore], ...]  # For each of those tokens.

    def extended(self, score: TokenScore, candidates: list[TokenScore]) -> "_Beam":
        token_ids = *self.token_ids, score.token_id
        return _Beam(self.logprob + score.logprob, token_ids, (*self.candidates, candidates))


class BeamState:
    """A beam search's counterpart of `RequestState`. Sequence i computes the ith best live beam.
    Scores may come in different steps; once all have, `choose` moves every beam on by a token."""

    def __init__(self, request: Request, sequence_ids: Iterator[int]) -> None:
        assert request.rules.beam_search is not None
        self.request, self._search = request, request.rules.beam_search
        self.metrics = RequestMetrics(request.arrival_time)
        self.sequences = tuple(
            Sequence(next(sequence_ids), request, index, [])
            for index in range(self._search.beam_width)
        )
        for sequence in self.sequences:
            sequence.beams = self.sequences
        self.sequences[0].token_ids += request.prompt_token_ids
        self._end_tokens = request.stop_token_ids | {request.eos_token_id}
        self._live, self._ended = [_Beam(0.0, (), ())], list[_Beam]()
        self._scores: dict[int, list[TokenScore]] = {}  # By the index of a live beam.
        self._outputs: list[CompletionOutput] = []  # Empty until the search is over.

    @property
    def is_scored(self) -> bool:
        return not self._outputs and len(self._scores) == len(self._live)

    def live_sequences(self) -> list[Sequence]:
        return [] if self._outputs else list(self.sequences)

    def finish_reasons(self) -> list[str | None]:
        return [output.finish_reason for output in self._outputs] or [None]

    def record(self, sequence: Sequence, result: SequenceResult, now: float) -> bool:
        """Keep a beam's candidates. Returns False, since its sequence never ends on its own."""
        if result.token_ids:
            # The sampled token is listed twice if it is among the likeliest.
            distinct = {s.token_id: s for s in result.scores[0] if s.logprob > -math.inf}
            self._scores[sequence.index] = list(distinct.values())
        return False

    def choose(self, now: float) -> list[tuple[int, int]]:
        """Choose the next beams: a parent's index and a token for each, or none if the search is
        over. Of equal candidates, the one met first wins."""
        scores, self._scores = self._scores, {}
        width, going_on = self._search.beam_width, []
        for index, beam in enumerate(self._live):
            count_token(self.metrics, now)
            for score in scores[index]:
                if score.token_id in self._end_tokens:
                    self._ended.append(beam.extended(score, scores[index]))
                else:
                    going_on.append((beam.logprob + score.logprob, index, score))
        best = heapq.nlargest(width, going_on, key=itemgetter(0))
        self._live = [self._live[index].extended(score, scores[index]) for _, index, score in best]
        self._ended = heapq.nlargest(width, self._ended, key=self._score)
        if self._can_improve():
            return [(index, score.token_id) for _, index, score in best]
        is_whole = best and len(self._live[0].token_ids) == self.request.max_tokens
        pool = self._ended + self._live if is_whole else self._ended
        self._outputs = self._describe(heapq.nlargest(width, pool, key=self._score))
        return []

    def break_off(self, finish_reason: str, cause: str | None = None) -> None:
        self._outputs = [
            CompletionOutput(0, "", [], 0.0, [], finish_reason, cause, self.request.lora_request)
        ]

    def take_output(self, now: float) -> RequestOutput | None:
        """The search's only output, at its end: until then any beam may be dropped."""
        if not self._outputs:
            return None
        request, self.metrics.finished_time = self.request, now
        return RequestOutput(
            request_id=request.request_id,
            prompt=request.prompt,
            prompt_token_ids=list(request.prompt_token_ids),
            prompt_logprobs=None,
            outputs=self._outputs,
            finished=True,
            metrics=copy.copy(self.metrics),
            lora_request=request.lora_request,
            num_cached_tokens=self.sequences[0].num_cached_tokens or 0,
        )

    def _can_improve(self) -> bool:
        """Whether a live beam may yet beat an ended one. A log-probability only ever falls."""
        if not self._live or len(self._live[0].token_ids) == self.request.max_tokens:
            return False
        if len(self._ended) < self._search.beam_width:
            return True
        best, worst_kept = self._live[0], self._score(self._ended[-1])
        lengths = len(best.token_ids) + 1, self.request.max_tokens
        return any(self._penalised(best.logprob, length) > worst_kept for length in lengths)

    def _score(self, beam: _Beam) -> float:
        return self._penalised(beam.logprob, len(beam.token_ids))

    def _penalised(self, logprob: float, length: int) -> float:
        """A score that orders as logprob / length ** length_penalty does, and cannot overflow."""
        if logprob >= 0:
            return math.inf
        return self._search.length_penalty * math.log(length) - math.log(-logprob)

    def _describe(self, beams: list[_Beam]) -> list[CompletionOutput]:
        params, outputs = self.request.rules.params, []
        places: dict[int, dict[int, Logprob]] = {}
        for index, beam in enumerate(beams):
            *body, last = token_ids = list(beam.token_ids)
            has_ended = last in self._end_tokens
            shown = body if has_ended else token_ids
            outputs.append(
                CompletionOutput(
                    index=index,
                    text=self._spell_out(beam, len(shown), places),
                    token_ids=token_ids if params.include_stop_str_in_output else shown,
                    cumulative_logprob=beam.logprob,
                    logprobs=[places[id(at)] for at in beam.candidates],
                    finish_reason="stop" if has_ended else "length",
                    stop_reason=last if has_ended else None,
                    lora_request=self.request.lora_request,
                )
            )
        return outputs

    def _spell_out(self, beam: _Beam, num_shown: int, places: dict[int, dict[int, Logprob]]) -> str:
        """The beam's text as it goes on from the prompt, with any leading space. Its candidates
        join `places`, by their list's id: beams share most of them, as in vLLM."""
        detokenizer, text = Detokenizer.of_output(self.request), ""
        for position, (token_id, at) in enumerate(
            zip(beam.token_ids, beam.candidates, strict=True)
        ):
            if id(at) not in places:
                places[id(at)] = as_logprobs(at, detokenizer)
                for entry in places[id(at)].values() if self._search.allowed_token_ids else ():
                    entry.rank = None
            if detokenizer and position < num_shown:
                text += detokenizer.push(token_id)
        if detokenizer and (leftover := detokenizer.flush()):
            add_leftover(places[id(at)][token_id], leftover, position < num_shown)
            text += leftover
        return text
