"""What the server takes on: each tenant's share of the queue, and each key's own limits."""

import math
from collections import Counter

from vllm_lora.entrypoints.server.auth import Tenant
from vllm_lora.entrypoints.server.middleware import Call
from vllm_lora.entrypoints.server.protocol.errors import HttpError, TooManyRequests
from vllm_lora.entrypoints.server.rates import Rate

# A body's memory once it is parsed and tokenised, at worst.
_BYTES_PER_BODY_BYTE = 24


class SharedRoom:
    """Room that a lone tenant may fill. Once it is full, the others may still take an equal share
    each, so with k tenants it holds about 1 + 1/2 + ... + 1/k times its size at most."""

    def __init__(self, size: int) -> None:
        self.size, self.total = size, 0
        self.taken: Counter[Tenant] = Counter()

    def has_room(self, tenant: Tenant, amount: int) -> bool:
        if tenant not in self.taken and self.total <= self.size // 8:
            return amount <= self.size  # Or a trickle would keep a large request out for good.
        equal_share = self.size // (len(self.taken) + (tenant not in self.taken))
        return self.total + amount <= self.size or self.taken[tenant] + amount <= equal_share

    def take(self, tenant: Tenant, amount: int) -> None:
        """Take room or, with a negative amount, give it back."""
        self.total += amount
        self.taken[tenant] += amount
        if not self.taken[tenant]:
            del self.taken[tenant]


class RequestQueue:
    """Counts the choices and the memory of the requests that are accepted and not yet answered.

    A request that could never be taken gets a 400, since a 429 would have it tried again.
    """

    def __init__(self, max_choices: int, max_bytes: int) -> None:
        self._choices, self._bytes = SharedRoom(max_choices), SharedRoom(max_bytes)

    def admit(self, call: Call, tenant: Tenant, num_choices: int) -> None:
        """Give a call its places until it ends, or refuse it. A refusal costs its key nothing."""
        caller, depth = call.caller, self._choices.size
        has = f"The request has {num_choices} choices (prompts times n)"
        if num_choices > depth:
            advice = "Split it, or raise --max-num-queued-reqs."
            raise HttpError(400, f"{has}, and the server takes {depth} at a time. {advice}", "n")
        if limit := caller.max_concurrent_sequences:
            own = f"this key may have {limit} at a time (max_concurrent_sequences)"
            if num_choices > limit:
                raise HttpError(400, f"{has}, and {own}. Split it.", "n")
            if self._choices.taken[tenant] + num_choices > limit:
                raise TooManyRequests("max_concurrent_sequences", f"Too many sequences: {own}.")
        _require(caller.requests, "requests_per_minute", 1)
        if not self._choices.has_room(tenant, num_choices):
            problem = f"The server's queue of {depth} (--max-num-queued-reqs) is full"
            raise TooManyRequests("queue", f"{problem}, and this tenant has its share.")
        self._take_bytes(call, tenant, min(_BYTES_PER_BODY_BYTE * call.body_size, self._bytes.size))
        self._choices.take(tenant, num_choices)
        call.held.callback(self._choices.take, tenant, -num_choices)
        caller.requests.use(1)

    def admit_prompts(self, call: Call, tenant: Tenant, num_tokens: int, num_bytes: int) -> None:
        """Count an admitted call's prompt tokens and its answer's memory, or refuse it."""
        tokens = call.caller.tokens
        if tokens.limit and num_tokens > tokens.limit:
            raise HttpError(
                400,
                f"The request has {num_tokens} prompt tokens, and this key may use {tokens.limit} "
                "a minute (tokens_per_minute). Send less.",
                "prompt",
            )
        if num_bytes > self._bytes.size:
            raise HttpError(
                400,
                f"The answer would take about {num_bytes} bytes of memory, and all may take "
                f"{self._bytes.size}. Ask for less, or raise --max-queued-bytes.",
                "n",
            )
        try:
            _require(tokens, "tokens_per_minute", num_tokens)
            self._take_bytes(call, tenant, num_bytes)
        except TooManyRequests:
            call.caller.requests.use(-1)
            raise
        tokens.use(num_tokens)

    def _take_bytes(self, call: Call, tenant: Tenant, num_bytes: int) -> None:
        """Raise the call's memory to this much. Its body's estimate has room for most answers."""
        if (more := num_bytes - call.num_bytes) > 0:
            if not self._bytes.has_room(tenant, more):
                problem = "The server's memory for requests (--max-queued-bytes) is full"
                raise TooManyRequests("memory", f"{problem}, and this tenant has its share.")
            call.num_bytes = num_bytes
            self._bytes.take(tenant, more)
            call.held.callback(self._bytes.take, tenant, -more)


def _require(rate: Rate, name: str, amount: int) -> None:
    if seconds := rate.seconds_until(amount):
        message = f"This key has used its {rate.limit} {name.replace('_', ' ')} ({name})."
        raise TooManyRequests(name, message, math.ceil(seconds))
