"""The roofline: the throughput that this machine's arithmetic and memory allow."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.workloads import RANK, Job, projection_shapes


class Machine(NamedTuple):
    flops: float  # The float32 peak, per second
    bandwidth: float  # bytes read per second


def measure_machine() -> Machine:
    """Measure both rates. The bandwidth is the better of torch's and our own, to bound both."""
    from benchmarks.peak import peak_flops
    from vllm_lora_kernels.cpu import CpuOps

    ops, large, x = CpuOps(torch.get_num_threads()), torch.ones(2**19, 512), torch.randn(1, 512)
    packed = ops.pack(large)
    read = _best_seconds(large.sum, lambda: ops.linear(x, packed, None))
    return Machine(peak_flops(ops.num_threads), large.nbytes / read)


def limit_tokens_per_second(
    machine: Machine, config: Any, job: Job, ranks: Sequence[int] | None = None
) -> float:
    """A job's roofline speed. Prefill is bound by arithmetic; each decode step by the slower of
    arithmetic and memory. `ranks` has each adapter's rank, where they are not all `RANK`."""
    requests, (body, head, per_rank, _) = len(job.adapters), _sizes(config)
    lengths = [len(prompt) for prompt in job.prompts]
    # Multiply-adds for a token of each request, and for each token that one attends to.
    per_token = [body + _rank(index, ranks) * per_rank for index in job.adapters]
    per_context = config.num_hidden_layers * 2 * config.num_attention_heads * config.head_dim

    prefill = requests * head + sum(
        length * (products + per_context * length / 2)
        for length, products in zip(lengths, per_token, strict=True)
    )
    seconds = 2 * prefill / machine.flops
    for step in range(1, job.output_tokens):
        context = sum(lengths) / requests + step
        flops = 2 * job.beam_width * (sum(per_token) + requests * (head + per_context * context))
        num_bytes = decode_bytes(config, job.adapters, context, ranks)
        seconds += max(flops / machine.flops, num_bytes / machine.bandwidth)
    return requests * job.output_tokens / seconds


def decode_bytes(
    config: Any, adapters: list[int | None], context: float, ranks: Sequence[int] | None = None
) -> float:
    """The bytes that one decode step must read, at 16 bits: the weights, each adapter once, and the
    cache, of which a request's beams may share all."""
    body, head, per_rank, _ = _sizes(config)
    weights = body + head + per_rank * sum(_rank(index, ranks) for index in set(adapters))
    return 2 * weights + cache_bytes(config, len(adapters) * context)


def cache_bytes(config: Any, tokens: float) -> float:
    return 2 * _sizes(config)[-1] * tokens


def _rank(adapter: int | None, ranks: Sequence[int] | None) -> int:
    if adapter is None:
        return 0
    return RANK if ranks is None else ranks[adapter]


def _sizes(config: Any) -> tuple[int, int, int, int]:
    """The number of values in the layers, the head, each rank of an adapter, and a token's keys
    and values."""
    shapes, layers = projection_shapes(config).values(), config.num_hidden_layers
    return (
        layers * sum(rows * columns for rows, columns in shapes),
        config.vocab_size * config.hidden_size,
        layers * sum(map(sum, shapes)),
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
