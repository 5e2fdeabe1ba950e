"""One sample as it grows: its text, its log-probabilities and why it ended."""

from vllm_lora.core.sequence import Sequence
from vllm_lora.engine.outputs.detokenizer import Detokenizer, add_leftover, as_logprobs
from vllm_lora.logprobs import Logprob
from vllm_lora.outputs import CompletionOutput
from vllm_lora.step import TokenScore


class Completion:
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._request, self._params = sequence.request, sequence.request.rules.params
        self._stop_strings = list(self._params.stop or [])
        self._detokenizer = Detokenizer.of_output(self._request)
        self._text = ""
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._num_sent_tokens = self._num_sent_characters = 0

    def append(self, token_id: int, scores: list[TokenScore] | None) -> None:
        """Add a token, and set `finish_reason` if it is the last."""
        request = self._request
        self.sequence.token_ids.append(token_id)
        if scores is not None:
            self._logprobs.append(as_logprobs(scores, self._detokenizer))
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
                if scores is not None:
                    add_leftover(self._logprobs[-1][token_id], leftover, is_shown)
            if self._stop_strings and self.sequence.num_generated > self._params.min_tokens:
                self._cut_at_stop_string(num_searched)

    def output(self, only_new: bool) -> CompletionOutput:
        num_characters = len(self._text)
        if self._stop_strings and not (
            self.finish_reason or self._params.include_stop_str_in_output
        ):
            # The end of the text may yet turn out to be the start of a stop string.
            num_characters = max(num_characters - max(map(len, self._stop_strings)) + 1, 0)
        first_token, first_character = self._num_sent_tokens, self._num_sent_characters
        if only_new:
            self._num_sent_tokens = self.sequence.num_generated
            self._num_sent_characters = num_characters
        has_logprobs = self._params.logprobs is not None
        return CompletionOutput(
            index=self.sequence.index,
            text=self._text[first_character:num_characters],
            token_ids=self.sequence.token_ids[len(self._request.prompt_token_ids) + first_token :],
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
            logprobs=self._logprobs[first_token:] if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            lora_request=self._request.lora_request,
        )

    def _cut_at_stop_string(self, num_searched: int) -> None:
        """Stop at the match that ends first, among those that end in the new text."""
        matches = [
            (start + len(string), start, string)
            for string in self._stop_strings
            if (start := self._text.find(string, max(num_searched - len(string) + 1, 0))) >= 0
        ]
        if matches:
            end, start, string = min(matches, key=lambda match: match[0])
            self._text = self._text[: end if self._params.include_stop_str_in_output else start]
            self.finish_reason, self.stop_reason = "stop", string
