"""Size prompts' chunks by time, since every running stream waits for the step that holds one."""

import statistics
import sys
from collections import deque

from vllm_lora.core.tenants import TenantQueue
from vllm_lora.step import Step

_MIN_TOKENS = 16  # Fewer would cost little less, and say nothing about a token's cost.
_TIMES_A_DECODE = 2.5  # However slow decoding is, prompts get most of a step.
_SAMPLES = 5
_UNLIMITED = sys.maxsize


class PromptChunks:
    """Learns what a step's decoding and each of its prompt tokens cost, and hands those out."""

    def __init__(self, step_seconds: float | None) -> None:
        self._step_seconds = step_seconds
        # Their medians are used, so that a compile or a stall does not count.
        self._decode_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self._token_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self.left = _UNLIMITED  # In this step. Decoding takes none, so no stream freezes.

    def record(self, step: Step, seconds: float) -> None:
        if not self._step_seconds:
            return
        counts = [s.stop - s.start - s.num_guessed for s in step.sequences]
        num_tokens = sum(counts) - counts.count(1)
        if counts and not num_tokens:
            self._decode_seconds.append(seconds)
        elif num_tokens >= _MIN_TOKENS:
            decoding = min(self._decode(), seconds / 2) if 1 in counts else 0
            self._token_seconds.append((seconds - decoding) / num_tokens)

    def begin_step(self, queues: list[TenantQueue]) -> None:
        """Set the step's prompt tokens. A large batch always has as many as rows, or its own cost
        would keep every prompt out."""
        self.left = _UNLIMITED
        if not (self._step_seconds and self._token_seconds):
            return
        # A light tenant's prompt does not wait for the sake of a flood's streams.
        decoding = [
            sequence.is_streamed and not queue.is_held
            for queue in queues
            for sequence in queue.running
            if sequence.num_generated
        ]
        if any(decoding) and (each := statistics.median_low(self._token_seconds)):
            spare = max(self._step_seconds, _TIMES_A_DECODE * self._decode()) - self._decode()
            self.left = max(int(spare / each), _MIN_TOKENS, len(decoding))

    def take(self, num_tokens: int) -> int:
        """How many of a sequence's tokens the step has time for."""
        granted = min(num_tokens, self.left)
        self.left -= granted
        return granted

    def _decode(self) -> float:
        return statistics.median_low(self._decode_seconds or [0])
