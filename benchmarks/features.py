"""Time the distinct workload when all 32 adapters use one feature, beside plain LoRA."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from benchmarks.report import print_table
from benchmarks.workloads import MODEL, RANK, SETTINGS, fresh_job, tokens_per_second, write_adapters
from vllm_lora import LLM, SamplingParams
from vllm_lora.lora.request import LoRARequest

FEATURES = "plain", "DoRA", "embedding and head LoRA", "saved head"


def add_feature(feature: str, folder: Path, config: Any) -> None:
    config_file, weights_file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings, tensors = json.loads(config_file.read_text()), load_file(weights_file)
    vocab, hidden, shapes = config.vocab_size, config.hidden_size, {}
    if feature == "DoRA":
        settings["use_dora"] = True
        for key in [key for key in tensors if "lora_B" in key]:
            magnitude = torch.ones(len(tensors[key]))
            tensors[key.replace("lora_B.weight", "lora_magnitude_vector")] = magnitude
    elif feature == "embedding and head LoRA":
        settings["target_modules"] += ["embed_tokens", "lm_head"]
        shapes = {
            "model.embed_tokens.lora_embedding_A": (RANK, vocab),
            "model.embed_tokens.lora_embedding_B": (hidden, RANK),
            "lm_head.lora_A.weight": (RANK, hidden),
            "lm_head.lora_B.weight": (vocab, RANK),
        }
    elif feature == "saved head":
        settings["modules_to_save"], shapes = ["lm_head"], {"lm_head.weight": (vocab, hidden)}
    for key, shape in shapes.items():
        tensors[f"base_model.model.{key}"] = torch.randn(shape).mul(0.03).bfloat16()
    config_file.write_text(json.dumps(settings))
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, weights_file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, config = parser.parse_args().rounds, AutoConfig.from_pretrained(MODEL)
    llm, rng = LLM(**SETTINGS, enable_lora=True, max_cpu_lora_bytes=4 * 2**30), random.Random(0)
    adapters: dict[str, list[LoRARequest]] = {feature: [] for feature in FEATURES}
    loads: dict[str, list[float]] = {feature: [] for feature in FEATURES}
    speeds: dict[str, list[float]] = {feature: [] for feature in FEATURES}
    with tempfile.TemporaryDirectory() as scratch:
        for feature in FEATURES:
            (Path(scratch) / feature).mkdir()
            for index, folder in enumerate(write_adapters(config, Path(scratch) / feature)):
                add_feature(feature, Path(folder), config)
                adapters[feature].append(LoRARequest(feature, index, folder))
                start = time.perf_counter()
                llm.add_lora(adapters[feature][-1])
                loads[feature].append(time.perf_counter() - start)
        for _ in range(rounds + 1):  # The first warms up.
            for feature in FEATURES:
                job = fresh_job("distinct", config.vocab_size, rng)
                params = SamplingParams(
                    temperature=0, max_tokens=job.output_tokens, ignore_eos=True
                )
                start = time.perf_counter()
                outputs = llm.generate(
                    job.prompts, params, use_tqdm=False, lora_request=adapters[feature]
                )
                tokens = [output.outputs[0].token_ids for output in outputs]
                speeds[feature].append(tokens_per_second(job, tokens, time.perf_counter() - start))
    medians = {feature: statistics.median(speeds[feature][1:]) for feature in FEATURES}
    rows = [
        [
            name,
            f"{speed:.0f}",
            f"{speed / medians['plain']:.0%}",
            f"{statistics.median(loads[name]):.2f}",
        ]
        for name, speed in medians.items()
    ]
    print_table(["Adapters", "Tokens/s", "Of plain", "Load, s"], rows)


if __name__ == "__main__":
    main()
