"""Checkpoints that load in an unusual form, and those that are refused."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import (
    edit_json,
    greedy,
    random_prompts,
    save_model,
    tokens_of,
)
from tests.support.families import rewrite_weights
from vllm_lora import LLM

PROMPTS = random_prompts([150, 7])


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "my modèle")


def test_a_tied_config_with_a_head_of_its_own(copy, oracle):
    edit_json(copy / "config.json", tie_word_embeddings=True)
    oracle.check(LLM(copy).generate(PROMPTS, greedy()), [None, None])


def test_a_config_saved_on_windows_and_a_home_path(copy, oracle, monkeypatch):
    for path in copy / "config.json", copy / "generation_config.json":
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(copy.parent))
    oracle.check(LLM(f"~/{copy.name}/").generate(PROMPTS, greedy()), [None, None])


def test_dummy_weights_need_only_a_config(model, tmp_path):
    shutil.copy(f"{model}/config.json", tmp_path)
    first, again, other = (
        tokens_of(
            LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, seed=seed).generate(
                PROMPTS, greedy()
            )
        )
        for seed in (0, 0, 1)
    )
    assert first == again != other


BROKEN = {
    "no config.json": lambda m: (m / "config.json").unlink(),
    "not valid JSON": lambda m: (m / "config.json").write_text("{"),
    "Supported: LlamaForCausalLM": lambda m: edit_json(m / "config.json", model_type="t5"),
    "LlamaForSequenceClassification": lambda m: edit_json(
        m / "config.json", architectures=["LlamaForSequenceClassification"]
    ),
    "quantised": lambda m: edit_json(m / "config.json", quantization_config={"bits": 4}),
    "eos_token_id": lambda m: edit_json(m / "generation_config.json", eos_token_id="1"),
    "hidden_act": lambda m: edit_json(m / "config.json", hidden_act="relu"),
    "rope_type": lambda m: edit_json(m / "config.json", rope_scaling={"rope_type": "proportional"}),
    "config.json implies": lambda m: edit_json(m / "config.json", intermediate_size=64),
    "Only safetensors": lambda m: (m / "model.safetensors").rename(m / "pytorch_model.bin"),
    "truncated": lambda m: os.truncate(m / "model.safetensors", 50_000),
    "git lfs pull": lambda m: (m / "model.safetensors").write_text("version https://git-lfs\n"),
    "no tensor lm_head": lambda m: rewrite_weights(
        m, lambda w: {k: v for k, v in w.items() if "lm_head" not in k}
    ),
    "skip_tokenizer_init": lambda m: [path.unlink() for path in m.glob("tokenizer*")],
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_checkpoint_names_its_fault(copy, message):
    BROKEN[message](copy)
    with pytest.raises(ValueError, match=message):
        LLM(copy)


def test_settings_that_the_checkpoint_cannot_meet(copy, adapters):
    with pytest.raises(ValueError, match="at most the model's 256"):
        LLM(copy, max_model_len=257)
    rewrite_weights(copy, lambda weights: weights | {"lm_head.weight": torch.full((333, 72), 1e6)})
    with pytest.raises(ValueError, match="overflows"):
        LLM(copy, dtype="half")
    with pytest.raises(ValueError, match="it holds an adapter"):
        LLM(adapters[0].path)


@pytest.mark.slow
def test_offline_mode_reads_a_sharded_model_from_the_hub_cache(tmp_path):
    repository, commit = tmp_path / "models--org--tiny", "a" * 40
    folder = save_model(repository / "snapshots" / commit, max_shard_size="60KB")
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    program = f"""
from vllm_lora import LLM, SamplingParams
llm = LLM("org/tiny", revision="v1", download_dir={str(tmp_path)!r})
print(llm.generate("the fox", SamplingParams(temperature=0))[0].outputs[0].token_ids)
LLM("org/other")
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    run = subprocess.run(
        [sys.executable, "-c", program], env=offline, capture_output=True, text=True
    )
    assert [json.loads(run.stdout)] == tokens_of(LLM(folder).generate("the fox", greedy(16)))
    assert "not in the local cache, and HF_HUB_OFFLINE is set" in run.stderr
