"""One Ray Data actor beside `LLM.generate`, on the distinct workload several times over."""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.contenders import Engine, Remote
from benchmarks.local_ray import local_ray
from benchmarks.report import print_table, processor
from benchmarks.workloads import (
    MODEL,
    SETTINGS,
    Job,
    fresh_job,
    repeated_job,
    tokens_per_second,
    write_adapters,
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ray_data", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=8, help="A job has 32 rows for each.")
    parser.add_argument("--blocks", type=int, default=8, help="Of the input dataset.")
    arguments = parser.parse_args()

    from transformers import AutoConfig  # Each contender's process imports this module again.

    config, rng, speeds = AutoConfig.from_pretrained(MODEL), random.Random(0), []
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_adapters(config, Path(scratch))
        warm_up = fresh_job("distinct", config.vocab_size, rng)._replace(output_tokens=2)
        _on_a_new_llm(warm_up, folders)  # For the caches of files and compiled kernels.
        for _ in range(arguments.rounds):
            job = repeated_job(config.vocab_size, rng, arguments.repeats)
            alone = tokens_per_second(job, *_on_a_new_llm(job, folders))
            with local_ray() as ray:  # Ended each time, so that it takes nothing from the other.
                outputs, *seconds = _on_ray(ray, job, folders, arguments.blocks)
            speeds.append([alone, *(tokens_per_second(job, outputs, s) for s in seconds)])
            print(speeds[-1], file=sys.stderr)

    print(f"{processor()}, {os.cpu_count()} cores; Ray {version('ray')}; {len(job.prompts)} rows\n")
    rows = []
    for column, name in enumerate(["`LLM.generate`", "One actor", "One actor, with its start"]):
        ratios = [found[column] / found[0] for found in speeds]
        speed = statistics.median(found[column] for found in speeds)
        spread = f"{min(ratios):.0%}, {max(ratios):.0%}"
        rows.append([name, f"{speed:.0f}", f"{statistics.median(ratios):.0%}", spread])
    print_table(["", "Tokens/s", "Of `LLM.generate`", "Lowest and highest"], rows)
    return 0


def _on_a_new_llm(job: Job, folders: list[str]) -> tuple[list[list[int]], float]:
    """Run a job on a new `LLM`, which like an actor reads the adapters while it is timed."""
    return Remote(Engine, folders, SETTINGS).call("generate", job)


def _on_ray(
    ray: Any, job: Job, folders: list[str], num_blocks: int
) -> tuple[list[list[int]], float, float]:
    """The outputs, and the seconds until the last is back: from the moment that the actor took up
    its first row, and from the start of the job."""
    from vllm_lora.ray_data import build_processor, vLLMEngineProcessorConfig

    config = vLLMEngineProcessorConfig(
        model_source=MODEL,
        engine_kwargs=SETTINGS | {"enable_lora": True},
        chat_template_stage=False,
        tokenize_stage=False,
    )
    params = {"temperature": 0, "max_tokens": job.output_tokens, "ignore_eos": True}
    answer = build_processor(config, lambda _: {"sampling_params": params})
    dataset = ray.data.from_items(
        [
            {"tokenized_prompt": prompt, "model": folders[adapter]}
            for prompt, adapter in zip(job.prompts, job.adapters, strict=True)
        ],
        override_num_blocks=num_blocks,
    )
    began = time.time()
    rows = answer(dataset).take_all()
    ended = time.time()
    first = min(row["metrics"]["finished_time"] - row["time_taken_llm"] for row in rows)
    return [row["generated_tokens"] for row in rows], ended - first, ended - began


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    sys.exit(main())
