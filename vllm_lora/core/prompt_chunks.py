"""Size prompts' chunks by time, since every running stream waits for the step that holds one."""

import statistics
from collections import deque

from vllm_lora.step import Step

_MIN_TOKENS = 16  # Fewer would cost little less, and say nothing about a token's cost.
_TIMES_A_DECODE = 2.5  # However slow decoding is, prompts get most of a step.
_SAMPLES = 5


class PromptChunks:
    """Learns what a step's decoding and each of its prompt tokens cost."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        # Their medians are used, so that a compile or a stall does not count.
        self._decode_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self._token_seconds: deque[float] = deque(maxlen=_SAMPLES)

    def record(self, step: Step, seconds: float) -> None:
        counts = [s.stop - s.start - s.num_guessed for s in step.sequences]
        num_tokens = sum(counts) - counts.count(1)
        if counts and not num_tokens:
            self._decode_seconds.append(seconds)
        elif num_tokens >= _MIN_TOKENS:
            decoding = min(self._decode(), seconds / 2) if 1 in counts else 0
            self._token_seconds.append((seconds - decoding) / num_tokens)

    def max_tokens(self, num_decoding: int) -> float:
        """The prompt tokens that a step may hold. A large batch always has as many as rows, or its
        own cost would keep every prompt out."""
        if not (self._token_seconds and (each := statistics.median_low(self._token_seconds))):
            return float("inf")
        decoding = self._decode()
        spare = max(self._step_seconds, _TIMES_A_DECODE * decoding) - decoding
        return max(spare // each, _MIN_TOKENS, num_decoding)

    def _decode(self) -> float:
        return statistics.median_low(self._decode_seconds or [0])
