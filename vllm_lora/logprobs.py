"""A token's log-probability, as outputs report it."""

from dataclasses import dataclass


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # 1 is the likeliest token.
    decoded_token: str | None = None
