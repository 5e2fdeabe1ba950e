"""Each adapter feature beside plain LoRA, when every adapter of the job uses it."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.arena import Arena
from benchmarks.report import print_table
from benchmarks.rounds import speeds_by_workload
from benchmarks.workloads import RANK, write_adapters

FEATURES = "plain", "DoRA", "embedding and head LoRA", "saved head"
_WORKLOADS = "distinct", "single"


def run(arena: Arena) -> bool:
    """The tests hold each feature to PEFT, so there is no accuracy check here."""
    config = arena.config
    jobs = {w: [arena.fresh_job(w) for _ in range(arena.rounds)] for w in _WORKLOADS}
    with ExitStack() as stack:
        scratch, engines = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for feature in FEATURES:
            for folder in (folders := write_adapters(config, scratch / feature)):
                add_feature(feature, Path(folder), config)
            started = arena.start_engine(folders, max_cpu_lora_bytes=4 * 2**30)
            engines[feature] = stack.enter_context(started)
        found = speeds_by_workload(jobs, engines, lambda *_: ())
    speeds = {w: {name: median(rounds) for name, rounds in found[w].items()} for w in found}

    def cells(feature: str, own: dict[str, float]) -> list[str]:
        return [f"{own[feature]:.0f}", f"{own[feature] / own['plain']:.0%}"]

    print(f"{arena.describe()}\n")
    print_table(
        ["Adapters", *(column for w in _WORKLOADS for column in (w, "Of plain"))],
        [[name, *(c for own in speeds.values() for c in cells(name, own))] for name in FEATURES],
    )
    # Each output token reads its own head once.
    seconds = 1 / speeds["distinct"]["saved head"] - 1 / speeds["distinct"]["plain"]
    share = 2 * config.vocab_size * config.hidden_size / arena.machine.bandwidth / seconds
    print(f"Reading the saved heads at full bandwidth takes {share:.0%} of the time they add.\n")
    return True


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
