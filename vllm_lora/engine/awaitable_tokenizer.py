"""Older vLLM's programs await `AsyncLLMEngine.get_tokenizer()`, and newer ones do not."""

import copy
from collections.abc import Generator
from typing import Any


def awaitable_copy(tokenizer: Any) -> Any:
    """A deep copy of a tokenizer, which gives itself when awaited."""
    plain = type(tokenizer)

    def itself(own: Any) -> Generator[None, None, Any]:
        yield from ()
        return own

    def as_plain(own: Any, protocol: int) -> Any:
        stripped = object.__new__(plain)
        vars(stripped).update(vars(own))
        return copy.copy, (stripped,)

    own = copy.deepcopy(tokenizer)
    own.__class__ = type(plain.__name__, (plain,), {"__await__": itself, "__reduce_ex__": as_plain})
    return own
