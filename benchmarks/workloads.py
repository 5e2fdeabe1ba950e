"""The work that is timed, and the random adapters it uses."""

import json
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, OUTPUT_TOKENS, RANK = 128, 64, 16
NUM_ADAPTERS = 32
# vllm-lora runs at its defaults, but for the size of the KV cache.
SETTINGS = {"model": MODEL, "device": "cpu", "kv_cache_memory_bytes": 256 * 2**20}

# For each request, the index of its adapter.
WORKLOADS: dict[str, list[int | None]] = {
    "base": [None] * 32,
    "identical": [0] * 32,
    "distinct": list(range(NUM_ADAPTERS)),
    "single": [0],
    "beams": list(range(8)),
}
BEAM_WIDTHS = {"beams": 4}
LONG_PROMPT_TOKENS, LONG_REQUESTS = 4096, 8
UNIFORM_RANK = 64


class Job(NamedTuple):
    prompts: list[list[int]]
    adapters: list[int | None]
    output_tokens: int
    beam_width: int = 1  # Above 1, a request's output is its best beam.
    arrivals: tuple[float, ...] = ()  # For a server, in seconds from the start. Empty: all at once.


def fresh_job(workload: str, vocab_size: int, rng: random.Random) -> Job:
    adapters = list(WORKLOADS[workload])
    prompts = [rng.choices(range(100, vocab_size), k=PROMPT_TOKENS) for _ in adapters]
    return Job(prompts, adapters, OUTPUT_TOKENS, BEAM_WIDTHS.get(workload, 1))


def repeated_job(vocab_size: int, rng: random.Random, repeats: int) -> Job:
    """The distinct workload, `repeats` times over."""
    parts = [fresh_job("distinct", vocab_size, rng) for _ in range(repeats)]
    prompts = [prompt for part in parts for prompt in part.prompts]
    return Job(prompts, parts[0].adapters * repeats, OUTPUT_TOKENS)


def long_job(
    vocab_size: int,
    rng: random.Random,
    requests: int = LONG_REQUESTS,
    prompt_tokens: int = LONG_PROMPT_TOKENS,
) -> Job:
    prompts = [rng.choices(range(100, vocab_size), k=prompt_tokens) for _ in range(requests)]
    return Job(prompts, list(range(requests)), OUTPUT_TOKENS)


def warm_up_job(job: Job) -> Job:
    """A job with the same batch and adapters, just long enough to run both prefill and decode. It
    takes the prompts' ends, so that it leaves nothing in a prefix cache that `job` could use."""
    return job._replace(prompts=[prompt[-48:] for prompt in job.prompts], output_tokens=4)


def mixed_ranks() -> list[int]:
    """Ranks from 4 to 128, redrawn until they hold the bytes of a batch at `UNIFORM_RANK`. That
    rank is round, so that padding does not slow the batch to compare with."""
    rng, ranks = random.Random(0), [0]
    while sum(ranks) != NUM_ADAPTERS * UNIFORM_RANK:
        ranks = [4, 128, *(rng.randint(4, 128) for _ in range(NUM_ADAPTERS - 2))]
    return ranks


def tokens_per_second(job: Job, outputs: list[list[int]], seconds: float) -> float:
    if [len(output) for output in outputs] != [job.output_tokens] * len(job.prompts):
        raise RuntimeError(f"A contender did not produce {job.output_tokens} tokens per request.")
    return len(outputs) * job.output_tokens / seconds


def projection_shapes(config: Any) -> dict[str, tuple[int, int]]:
    """(in, out) of each projection in a layer."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q_size = config.num_attention_heads * config.head_dim
    kv_size = config.num_key_value_heads * config.head_dim
    return {
        "self_attn.q_proj": (hidden, q_size),
        "self_attn.k_proj": (hidden, kv_size),
        "self_attn.v_proj": (hidden, kv_size),
        "self_attn.o_proj": (q_size, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }


def write_adapters(
    config: Any,
    root: Path,
    device: Any = "cpu",
    *,
    ranks: Sequence[int] = (RANK,) * NUM_ADAPTERS,
    modules: Iterable[str] | None = None,
) -> list[str]:
    """Write a random adapter for each of `ranks`, on all projections or on `modules`."""
    own = projection_shapes(config)
    shapes = {
        f"model.layers.{layer}.{name}": own[name]
        for layer in range(config.num_hidden_layers)
        for name in modules or own
    }
    return [
        write_adapter(root / f"adapter{index}", shapes, rank, index, device)
        for index, rank in enumerate(ranks)
    ]


def write_adapter(
    folder: Path, shapes: Mapping[str, tuple[int, int]], rank: int, seed: int, device: Any = "cpu"
) -> str:
    """Write a random adapter for the modules at these paths, each with its (in, out)."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(parents=True)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({".".join(path.split(".")[-2:]) for path in shapes}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {
        f"base_model.model.{path}.lora_{factor}.weight": (
            torch.randn(shape, generator=generator, device=device).mul(0.03).bfloat16().cpu()
        )
        for path, (in_features, out_features) in shapes.items()
        for factor, shape in (("A", (rank, in_features)), ("B", (out_features, rank)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)
