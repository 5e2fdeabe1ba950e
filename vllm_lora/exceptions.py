"""The errors that callers may want to tell apart."""

from collections.abc import Sequence
from typing import Any


class VLLMValidationError(ValueError):
    """An error for bad input. `parameter` names the argument at fault, where there is one."""

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class LoRAAdapterNotFoundError(VLLMValidationError):
    """An adapter's folder, or a file that it must hold, does not exist."""


class SourceUnavailableError(VLLMValidationError):
    """The Hub or a remote store gave no answer for files that are not cached. Try again later."""


class GenerationError(RuntimeError):
    """Some requests of a call failed while running. `outputs` holds what the call would return;
    failed ones have `finish_reason == "error"`, with the cause in `stop_reason`."""

    def __init__(self, message: str, outputs: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)


class EngineDeadError(RuntimeError):
    """An engine has stopped for good: one of its ranks died, or it is an `AsyncLLMEngine` that was
    shut down or whose step failed."""
