"""A beam search in flight: which beams go on, which have ended, and the output made from them."""

import copy
import heapq
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from vllm_lora.core.sequence import Sequence
from vllm_lora.engine.outputs.detokenizer import Detokenizer
from vllm_lora.engine.outputs.places import Place, add_leftover, as_reported, pack, unpack
from vllm_lora.engine.outputs.request_state import count_token
from vllm_lora.outputs import CompletionOutput, RequestMetrics, RequestOutput
from vllm_lora.request import Request
from vllm_lora.step import SequenceResult, TokenScore


class _Beam(NamedTuple):
    logprob: float
    token_ids: tuple[int, ...]  # Without the prompt.
    candidates: tuple[bytes, ...]  # For each of those tokens: packed, and with no text yet.

    def extended(self, score: TokenScore, candidates: bytes) -> "_Beam":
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
        # By the index of a live beam: the candidates to choose from, and the same packed.
        self._scores: dict[int, tuple[list[TokenScore], bytes]] = {}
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
            has_ranks = not self._search.allowed_token_ids
            place: Place = {
                token_id: (logprob, rank if has_ranks else None, None)
                for token_id, logprob, rank in distinct.values()
            }
            self._scores[sequence.index] = list(distinct.values()), pack(place)
        return False

    def choose(self, now: float) -> list[tuple[int, int]]:
        """Choose the next beams: a parent's index and a token for each, or none if the search is
        over. Of equal candidates, the one met first wins."""
        scores, self._scores = self._scores, {}
        width, going_on = self._search.beam_width, list[tuple[float, int, TokenScore]]()
        to_beat = -math.inf
        for index, beam in enumerate(self._live):
            count_token(self.metrics, now)
            candidates, packed = scores[index]
            for score in candidates:
                if score.token_id in self._end_tokens:
                    self._ended.append(beam.extended(score, packed))
                elif (logprob := beam.logprob + score.logprob) > to_beat:
                    going_on.append((logprob, index, score))
            if len(going_on) >= 2 * width:
                going_on = heapq.nlargest(width, going_on, key=itemgetter(0))
                to_beat = going_on[-1][0]
        best = heapq.nlargest(width, going_on, key=itemgetter(0))
        self._live = [self._live[i].extended(score, scores[i][1]) for _, i, score in best]
        self._ended = heapq.nlargest(width, self._ended, key=self._score)
        if self._can_improve():
            return [(index, score.token_id) for _, index, score in best]
        is_whole = best and len(self._live[0].token_ids) == self.request.max_tokens
        pool = self._ended + self._live if is_whole else self._ended
        self._outputs = self._describe(heapq.nlargest(width, pool, key=self._score))
        if not self.request.packs_logprobs:
            for _ in spell_out(self.request, self._outputs):
                pass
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
        """The beams as `spell_out` takes them: with no text, and with any end token."""
        outputs = []
        for index, beam in enumerate(beams):
            last, places = beam.token_ids[-1], list[Any](beam.candidates)
            has_ended = last in self._end_tokens
            outputs.append(
                CompletionOutput(
                    index=index,
                    text="",
                    token_ids=list(beam.token_ids),
                    cumulative_logprob=beam.logprob,
                    logprobs=places,
                    finish_reason="stop" if has_ended else "length",
                    stop_reason=last if has_ended else None,
                    lora_request=self.request.lora_request,
                )
            )
        return outputs


def spell_out(
    request: Request, beams: list[CompletionOutput], with_logprobs: bool = True
) -> Iterator[None]:
    """Finish a search's outputs: give each beam its text as it goes on from the prompt, with any
    leading space, and each candidate its own. That is slow, so it yields after every token."""
    reported: dict[int, tuple[bytes, Any]] = {}  # Beams share most places. Each keeps its id taken.
    for beam in beams:
        detokenizer, places = Detokenizer.of_output(request), list[Any](beam.logprobs or ())
        has_ended = beam.finish_reason == "stop"
        for position, (token_id, packed) in enumerate(zip(beam.token_ids, places, strict=True)):
            is_last, place = position == len(places) - 1, None
            if with_logprobs and (is_last or id(packed) not in reported):
                place = {
                    candidate: (logprob, rank, detokenizer.peek(candidate) if detokenizer else None)
                    for candidate, (logprob, rank, _) in unpack(packed).items()
                }
            if detokenizer and not (is_last and has_ended):
                beam.text += detokenizer.push(token_id)
            if is_last and detokenizer and (leftover := detokenizer.flush()):
                beam.text += leftover
                if place:
                    add_leftover(place, token_id, leftover, not has_ended)
            if place:
                places[position] = as_reported(place, request)
                if not is_last:  # Another beam's leftover is not this one's.
                    reported[id(packed)] = packed, places[position]
            elif with_logprobs:
                places[position] = reported[id(packed)][1]
            yield
        beam.logprobs = places if with_logprobs else None
        if has_ended and not request.rules.params.include_stop_str_in_output:
            beam.token_ids.pop()
