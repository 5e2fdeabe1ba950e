"""vllm-lora inspect."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import copy_adapter, edit_json, save_adapter, save_model
from tests.support.features import GROUPS, MORE, save_group
from vllm_lora.entrypoints.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def inspect(capsys):
    def run(*words):
        capsys.readouterr()
        status = main(["inspect", *map(str, words), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["servable"])
        return report

    return run


def config_of(model, folder):
    """The model with no weights to read."""
    folder.mkdir()
    return Path(shutil.copy(Path(model) / "config.json", folder)).parent


def test_the_report(inspect, model, tmp_path):
    settings = {"use_dora": True, "rank_pattern": {"lm_head": 2}, "vocab_size": MORE}
    targets = ["q_proj", "lm_head", "embed_tokens"]
    weights = Path(save_adapter(model, tmp_path / "a", target_modules=targets, **settings).path)
    weights /= WEIGHTS
    moved = tmp_path / Path(model).name
    assert inspect(tmp_path / "a", "--model", config_of(model, moved)) == {
        "adapter": str(tmp_path / "a"),
        "model": str(moved),
        "servable": True,
        "problem": None,
        "weights_file": str(weights),
        "file_bytes": weights.stat().st_size,
        "base_model": model,
        "ranks": [2, 4],
        "targets": sorted(targets),
        "num_modules": 4,
        "features": ["rank_pattern", "dora", "embedding_lora", "head_lora"],
        "dtypes": ["float32"],
        "num_parameters": sum(tensor.numel() for tensor in load_file(weights).values()),
        "vocab_size": MORE,
        "warnings": ["The model has only its config, so no tokenizer was checked."],
    }


@pytest.mark.parametrize("group", ["tied", "phi", "gpt2"])
def test_what_is_served_is_reported_as_servable(inspect, tmp_path, group):
    model, _, features = save_group(group, tmp_path, num_hidden_layers=1)
    bare = config_of(model, tmp_path / "bare")
    for name in GROUPS[group]:
        for words in [], ["--model", bare]:
            assert inspect(features[name].path, *words)["problem"] is None


def test_faults_are_reported(inspect, model, adapters, tmp_path):
    wider = save_model(tmp_path / "wider", hidden_size=96)
    report = inspect(adapters[0].path, "--model", wider)
    assert report["ranks"] == [3] and "another base model" in report["problem"]
    assert "not found" in inspect(tmp_path / "nowhere")["problem"]
    copy_adapter(adapters[0], tmp_path / "a")
    halves = {k: v for k, v in load_file(Path(adapters[0].path) / WEIGHTS).items() if "_A" in k}
    save_file(halves, tmp_path / "a" / WEIGHTS)
    assert "lora_B.weight', but it is missing" in inspect(tmp_path / "a")["problem"]
    edit_json(tmp_path / "a/adapter_config.json", peft_type="IA3")
    assert "IA3" in inspect(tmp_path / "a")["problem"]
    assert main(["inspect", adapters[0].path, "--model", str(tmp_path / "nowhere")]) == 1


def test_the_text_form_keeps_text_as_text(adapters, tmp_path, capsys):
    copy_adapter(adapters[1], tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="a\nservable \x1b[2J")
    assert main(["inspect", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"ranks           16", "targets         q_proj, v_proj"} <= set(lines)
    assert r"base model      'a\nservable \x1b[2J'" in lines
    assert lines[-1] == "servable        yes, as far as can be told without --model"


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), Path.unlink])
def test_a_model_whose_tokenizer_cannot_load(inspect, model, adapters, tmp_path, damage):
    broken = shutil.copytree(model, tmp_path / "model")
    for path in broken.glob("tokenizer*"):
        damage(path)
    words = adapters[0].path, "--model", broken
    assert "Cannot load a tokenizer" in inspect(*words)["problem"]
    assert inspect(*words, "--tokenizer", model)["servable"]
    assert inspect(*words, "--skip-tokenizer-init")["servable"]


def test_warnings_are_shown(inspect, model, adapters, tmp_path, capsys):
    copy_adapter(adapters[0], tmp_path)
    assert inspect(tmp_path, "--model", model)["warnings"] == []
    edit_json(tmp_path / "adapter_config.json", lora_alpha=0, base_model_name_or_path="org/other")
    (tmp_path / "config.json").write_text('{"rope_scaling": {"type": "linear", "factor": 2}}')
    alpha, base, rope = inspect(tmp_path, "--model", model)["warnings"]
    assert "lora_alpha is 0" in alpha and "org/other" in base and "linear" in rope
    assert inspect(tmp_path)["warnings"] == [alpha]
    assert main(["inspect", str(tmp_path), "--model", model]) == 0
    assert f"warning         {base}" in capsys.readouterr().out.splitlines()
