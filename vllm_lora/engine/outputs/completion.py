"""One sample as it grows: its text, its log-probabilities and why it ended."""

from vllm_lora.core.sequence import Sequence
from vllm_lora.engine.outputs.detokenizer import Detokenizer
from vllm_lora.engine.outputs.places import add_leftover, as_reported, place_of
from vllm_lora.engine.outputs.stop_strings import StopStrings
from vllm_lora.logprobs import Logprob
from vllm_lora.outputs import CompletionOutput
from vllm_lora.step import TokenScore


class Completion:
    """One of `n` samples. There may be thousands, so it is given a detokenizer and its own copy of
    the prompt only with its first token."""

    def __init__(self, sequence: Sequence, stop_strings: StopStrings | None) -> None:
        self.sequence = sequence
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._request, self._params = sequence.request, sequence.request.rules.params
        self._stop_strings, self._has_begun = stop_strings, False
        self._detokenizer: Detokenizer | None = None
        self._text = ""
        self._logprobs: list[dict[int, Logprob]] = []  # Those that have not been sent as a delta.
        self._cumulative_logprob = 0.0
        self._num_sent_tokens = self._num_sent_characters = 0

    def append(self, token_id: int, scores: list[TokenScore] | None) -> None:
        """Add a token, and set `finish_reason` if it is the last."""
        request, place = self._request, None
        if not self._has_begun:
            self._detokenizer = Detokenizer.of_output(request)
            self.sequence.token_ids, self._has_begun = list(self.sequence.token_ids), True
        self.sequence.token_ids.append(token_id)
        if scores is not None:
            place = place_of(scores, self._detokenizer)
            self._cumulative_logprob += scores[0].logprob
        if token_id == request.eos_token_id:
            self.finish_reason = "stop"
        elif token_id in request.stop_token_ids:
            self.finish_reason, self.stop_reason = "stop", token_id
        elif self.sequence.num_generated >= request.max_tokens:
            self.finish_reason = "length"
        if self._detokenizer is not None:
            num_searched = len(self._text)
            is_shown = self.finish_reason != "stop" or self._params.include_stop_str_in_output
            if is_shown:
                self._text += self._detokenizer.push(token_id)
            if self.finish_reason and (leftover := self._detokenizer.flush()):
                self._text += leftover
                if place is not None:
                    add_leftover(place, token_id, leftover, is_shown)
            if self._stop_strings and self.sequence.num_generated > self._params.min_tokens:
                self._cut_at(self._stop_strings.find(self._text, num_searched))
        if place is not None:
            self._logprobs.append(as_reported(place, request))

    def output(self, only_new: bool) -> CompletionOutput:
        num_characters = len(self._text)
        if self._stop_strings and not (
            self.finish_reason or self._params.include_stop_str_in_output
        ):
            # The end of the text may yet turn out to be the start of a stop string.
            num_characters = max(num_characters - self._stop_strings.max_length + 1, 0)
        first_token, first_character = self._num_sent_tokens, self._num_sent_characters
        logprobs = None if self._params.logprobs is None else self._logprobs.copy()
        if only_new:
            self._num_sent_tokens = self.sequence.num_generated
            self._num_sent_characters = num_characters
            self._logprobs.clear()
        return CompletionOutput(
            index=self.sequence.index,
            text=self._text[first_character:num_characters],
            token_ids=self.sequence.token_ids[len(self._request.prompt_token_ids) + first_token :],
            cumulative_logprob=None if logprobs is None else self._cumulative_logprob,
            logprobs=logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            lora_request=self._request.lora_request,
        )

    def _cut_at(self, match: tuple[int, str] | None) -> None:
        if match:
            end, string = match
            is_kept = self._params.include_stop_str_in_output
            self._text = self._text[: end if is_kept else end - len(string)]
            self.finish_reason, self.stop_reason = "stop", string
