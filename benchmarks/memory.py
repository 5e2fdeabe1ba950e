"""Resident memory in the distinct workload, above the imports, beside what the engine must hold."""

import random
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contenders import Engine, Remote
from benchmarks.report import print_table
from benchmarks.workloads import MODEL, SETTINGS, Job, fresh_job, tokens_per_second

# Each is imported on top of those before it. In transformers 5, any model's config class brings in
# much of torch.distributed; loading a tokenizer does so too.
_IMPORTS = {
    "torch and `AutoTokenizer`": ("torch", "transformers.models.auto.tokenization_auto"),
    "and `LlamaConfig`, `vllm_lora.LLM`": (
        "transformers.models.llama.configuration_llama",
        "vllm_lora.entrypoints.llm",
    ),
    "and Numba": ("numba",),
}


def report_memory(config: Any, folders: list[str], rounds: int) -> None:
    """Print memory use after one round, when the KV cache holds only that round's blocks, and after
    `rounds` more, when the prefix cache has filled it. The compile cache should be warm."""
    from huggingface_hub import hf_hub_download

    weights = Path(hf_hub_download(MODEL, "model.safetensors")).stat().st_size
    adapters = sum(Path(folder, "adapter_model.safetensors").stat().st_size for folder in folders)
    token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    process, rng, rows, kv = Remote(_Measured, folders), random.Random(0), [], 0
    try:
        imports, (block_size, num_blocks) = process.call("facts")[0]
        for index in range(rounds + 1):
            job = fresh_job("distinct", config.vocab_size, rng)
            resident, _ = process.call("resident_after", job)
            # A request's last token is never cached, and only full blocks outlast a request.
            full, rest = divmod(len(job.prompts[0]) + job.output_tokens - 1, block_size)
            blocks = min(len(job.prompts) * ((index + 1) * full + bool(rest)), num_blocks)
            kv = blocks * block_size * token_bytes
            if index in (0, rounds):
                when, held = f"round {index + 1}", weights + adapters + kv
                rows.append(_row(f"After {when}", resident, held, imports))
                rows.append(_row(f"Peak up to {when}", process.peak_resident_bytes, held, imports))
    finally:
        process.close()
    sizes = zip(_IMPORTS, imports, strict=True)
    print_table(
        ["Memory", "Resident, MB", "Held, MB", *(f"{n}: {_mb(b)} MB" for n, b in sizes)], rows
    )
    print(
        "A ratio is resident memory above that column's imports, over what is held: weights "
        f"({_mb(weights)} MB), adapters ({_mb(adapters)} MB) and KV (in the end {_mb(kv)} MB).\n"
    )


class _Measured:
    def __init__(self, folders: list[str]) -> None:
        self._imports = []
        for modules in _IMPORTS.values():
            for module in modules:
                import_module(module)
            self._imports.append(_resident_bytes())
        self._engine = Engine(folders, SETTINGS)

    def facts(self) -> tuple[list[int], tuple[int, int]]:
        capacity = self._engine.llm.llm_engine.capacity
        return self._imports, (capacity.block_size, capacity.num_blocks)

    def resident_after(self, job: Job) -> int:
        tokens_per_second(job, self._engine.generate(job), 1)  # Checks that all the work was done.
        return _resident_bytes()


def _row(name: str, resident: int, held: int, imports: list[int]) -> list[str]:
    ratios = (f"{(resident - imported) / held:.2f}x" for imported in imports)
    return [name, _mb(resident), _mb(held), *ratios]


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _mb(num_bytes: int) -> str:
    return f"{num_bytes / 1e6:.0f}"
