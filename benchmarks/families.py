"""Each model family beside a Llama of the same size, all with random weights."""

import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from transformers import AutoConfig

from benchmarks.arena import Arena
from benchmarks.contenders import Engine, Remote
from benchmarks.report import print_table
from benchmarks.rounds import speeds_by_workload
from benchmarks.workloads import NUM_ADAPTERS, RANK, SETTINGS, write_adapter
from vllm_lora.models import registry

_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
_WORKLOADS = "distinct", "single"


def run(arena: Arena) -> bool:
    """The tests hold each family to PEFT, so there is no accuracy check here."""
    llama = {name: getattr(arena.config, name) for name in _SIZES.split()}
    llama["num_key_value_heads"] = arena.config.num_key_value_heads
    ungated = llama["intermediate_size"] * 3 // 2  # Two matrices hold the weights of three.
    own_heads = llama | {"num_key_value_heads": llama["num_attention_heads"]}
    pairs = {name: (llama, llama) for name in ("mistral", "qwen2", "qwen3", "gemma2", "phi3")}
    pairs["phi"] = llama | {"intermediate_size": ungated}, llama
    pairs["gpt2"] = llama | {"n_inner": ungated}, own_heads  # It shares no keys and values.
    print(f"{arena.describe()}\n")
    header = ["Family", *(column for w in _WORKLOADS for column in (w, "Of Llama"))]
    print_table(header, ([name, *_compare(arena, name, *pair)] for name, pair in pairs.items()))
    return True


def _compare(arena: Arena, family: str, sizes: dict[str, Any], llama: dict[str, Any]) -> list[str]:
    jobs = {w: [arena.fresh_job(w) for _ in range(arena.rounds)] for w in _WORKLOADS}
    with (
        tempfile.TemporaryDirectory() as scratch,
        _start(family, sizes, Path(scratch)) as own,
        _start("llama", llama, Path(scratch)) as plain,
    ):
        found = speeds_by_workload(jobs, {family: own, "llama": plain}, lambda *_: ())
    medians = ([median(rounds) for rounds in speeds.values()] for speeds in found.values())
    return [cell for own, plain in medians for cell in (f"{own:.0f}", f"{own / plain:.0%}")]


def _start(family: str, sizes: dict[str, Any], root: Path) -> closing[Remote]:
    shared = {"dtype": "bfloat16", "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **sizes, **shared)
    config.save_pretrained(root / family)
    model_class = registry.find([], family)
    assert model_class is not None
    shapes = model_class(config).linear_modules()
    folders = [write_adapter(root / f"{family}{n}", shapes, RANK, n) for n in range(NUM_ADAPTERS)]
    settings = {"model": str(root / family), "load_format": "dummy", "skip_tokenizer_init": True}
    return closing(Remote(Engine, folders, SETTINGS | settings | {"max_model_len": 512}))
