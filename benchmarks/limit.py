"""The most that this machine's arithmetic and memory allow."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.workloads import OUTPUT_TOKENS, PROMPT_TOKENS, RANK, Job, projection_shapes


class Machine(NamedTuple):
    flops: float  # fp32 matrix products, per second
    bandwidth: float  # bytes read per second


def measure_machine() -> Machine:
    """Each rate is the better of torch's and our own, since a limit must bound both."""
    from vllm_lora_kernels.cpu import CpuOps

    ops = CpuOps(torch.get_num_threads())
    x, weight = torch.randn(1536, 512), torch.randn(2048, 512)
    packed = ops.pack(weight)
    product = _best_seconds(lambda: x @ weight.T, lambda: ops.linear(x, packed, None))
    large = torch.ones(2**18, 512)
    packed_large = ops.pack(large)
    read = _best_seconds(large.sum, lambda: ops.linear(x[:1], packed_large, None))
    return Machine(2 * len(x) * weight.numel() / product, large.nbytes / read)


def limit_tokens_per_second(machine: Machine, config: Any, job: Job) -> float:
    """Prefill is bound by arithmetic; each decode step by the slower of arithmetic and memory."""
    requests, (body, head, adapter, _) = len(job.adapters), _sizes(config)
    # Multiply-adds for one token of every request, and for each token that it attends to.
    per_token = requests * body + sum(index is not None for index in job.adapters) * adapter
    q_size = config.num_attention_heads * config.head_dim
    per_context = requests * config.num_hidden_layers * 2 * q_size

    prefill = PROMPT_TOKENS * (per_token + per_context * PROMPT_TOKENS / 2) + requests * head
    seconds = 2 * prefill / machine.flops
    for context in range(PROMPT_TOKENS + 1, PROMPT_TOKENS + OUTPUT_TOKENS):
        flops = 2 * job.beam_width * (per_token + requests * head + per_context * context)
        num_bytes = decode_bytes(config, job.adapters, context)
        seconds += max(flops / machine.flops, num_bytes / machine.bandwidth)
    return requests * OUTPUT_TOKENS / seconds


def decode_bytes(config: Any, adapters: list[int | None], context: float) -> float:
    """What one decode step must read, at 16 bits: the weights, each adapter once, and the cache,
    of which a request's beams may share all."""
    body, head, adapter, kv = _sizes(config)
    return 2 * (body + head + len(set(adapters) - {None}) * adapter + len(adapters) * kv * context)


def _sizes(config: Any) -> tuple[int, int, int, int]:
    """The number of values in the layers, the head, an adapter, and a token's keys and values."""
    shapes, layers = projection_shapes(config).values(), config.num_hidden_layers
    return (
        layers * sum(rows * columns for rows, columns in shapes),
        config.vocab_size * config.hidden_size,
        layers * RANK * sum(map(sum, shapes)),
        layers * 2 * config.num_key_value_heads * config.head_dim,
    )


def _best_seconds(*candidates: Callable[[], object]) -> float:
    timings = []
    for run in candidates:
        for _ in range(20):
            start = time.perf_counter()
            run()
            timings.append(time.perf_counter() - start)
    return min(timings)
