"""Adapters that are served with a warning, and config keys that PEFT does not know."""

import dataclasses
import json
import shutil

import pytest
from peft import LoraConfig

from tests.support import copy_adapter, edit_json, greedy
from vllm_lora import LLM
from vllm_lora.lora.peft_format.config_keys import unknown_keys
from vllm_lora.lora.request import LoRARequest
from vllm_lora.storage import remote as remote_storage

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = "adapter_config.json"
FOLLOWED, NEWER = "0.22.0", "0.22.1.dev0@1a2b3c4"


@pytest.fixture
def adapter(adapters, tmp_path):
    return copy_adapter(adapters[0], tmp_path / "a")


@pytest.fixture
def warnings(caplog):
    def of(llm, adapter):
        """Reading it again must add none."""
        caplog.clear()
        for _ in range(2):
            llm.add_lora(dataclasses.replace(adapter, load_inplace=True))
        return [record.message for record in caplog.records if "vllm_lora" in record.name]

    return of


def test_every_key_of_peft_is_known():
    assert not unknown_keys(dict.fromkeys(LoraConfig.__dataclass_fields__, True))


@pytest.mark.parametrize(
    ("key", "value", "version"),
    [
        *(("unsloth_training_method", "lora", version) for version in (None, FOLLOWED, NEWER)),
        ("unsloth_fixed", True, NEWER),
        ("use_gradient_checkpointing", True, NEWER),
        ("training_config", {"epochs": 3}, None),
        *((key, True, FOLLOWED) for key in ("use_chat_template", "use_reentrant", "use_packing")),
        ("num_train_epochs", 3, NEWER),
        ("customer", "acme", NEWER),
        ("max_seq_length", 2048, None),
        ("sweep_config", {"id": 1}, FOLLOWED),
    ],
)
def test_a_note_is_served_with_one_line(
    llm, oracle, adapter, tmp_path, warnings, key, value, version
):
    edit_json(tmp_path / "a" / CONFIG, **{key: value}, peft_version=version)
    [line] = warnings(llm, adapter)
    assert key in line
    oracle.check(llm.generate("the fox", greedy(4), lora_request=adapter), [adapter])


@pytest.mark.parametrize(
    ("key", "value", "version"),
    [
        *(("use_mora", True, version) for version in (None, FOLLOWED, NEWER)),
        *(("zeta_config", {"r": 2}, version) for version in (None, "unknown", NEWER)),
        ("trainable_head_indices", [1], "0.23.0"),
        ("ensure_other_tying", True, "1.0.0"),
        ("use_gradient_routing", True, NEWER),
        ("scaling_mode", "sqrt", NEWER),
        ("enable_lora", [True, False, True], None),
    ],
)
def test_what_may_be_a_variant_is_refused_unless_it_is_off(
    llm, adapter, tmp_path, warnings, key, value, version
):
    edit_json(tmp_path / "a" / CONFIG, **{key: value}, peft_version=version)
    with pytest.raises(ValueError, match=f"{key}.* not supported"):
        llm.add_lora(adapter)
    edit_json(tmp_path / "a" / CONFIG, **{key: None})
    assert not warnings(llm, adapter)


def test_another_base_model(model, adapter, tmp_path, warnings):
    llm = LLM(shutil.copytree(model, tmp_path / "Meta-Llama-3.1-8B-Instruct"), enable_lora=True)
    for name in (
        None,
        "meta-llama/Llama-3.1-8B-Instruct",
        "unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit",
        "hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16",
        "/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f/",
        "D:\\models\\Llama-3.1-8B-Instruct-FP8-dynamic",
    ):
        edit_json(tmp_path / "a" / CONFIG, base_model_name_or_path=name)
        assert not warnings(llm, adapter), name
    for name in "meta-llama/Llama-3.1-8B", "unsloth/llama-3-8b-Instruct-bnb-4bit", "a\nb":
        edit_json(tmp_path / "a" / CONFIG, base_model_name_or_path=name)
        [line] = warnings(llm, adapter)
        assert f"names {name!r} as its base model" in line


def test_a_copy_of_a_stores_model_has_no_name_to_compare(model, adapter, tmp_path, warnings):
    copy = remote_storage.download_model(f"file://{model}", str(tmp_path))
    assert not warnings(LLM(copy, enable_lora=True), adapter)


def test_an_alpha_of_zero(llm, oracle, adapter, tmp_path, warnings):
    edit_json(tmp_path / "a" / CONFIG, lora_alpha=0)
    [line] = warnings(llm, adapter)
    assert "lora_alpha is 0" in line
    oracle.check(llm.generate("the fox", greedy(4), lora_request=adapter), [None])


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("saved", "warns_plain", "warns_scaled"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, True, False),
        ({"rope_parameters": LINEAR | {"rope_theta": 10000}}, True, False),
        ({"rope_scaling": LINEAR | {"factor": 4}}, True, True),
        ({"rope_scaling": None, "rope_theta": 10000}, False, True),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, True, True),
        ({"learning_rate": 1e-4}, False, False),
        ({"rope_scaling": 3}, False, False),
        ([], False, False),
    ],
)
def test_other_rotary_scaling(
    make_llm, adapter, tmp_path, warnings, saved, warns_plain, warns_scaled
):
    (tmp_path / "a/config.json").write_text(json.dumps(saved))
    for overrides, warns in ({}, warns_plain), ({"rope_scaling": LINEAR}, warns_scaled):
        lines = warnings(make_llm(hf_overrides=overrides), adapter)
        assert ["rotary" in line for line in lines] == [True] * warns


def test_the_config_beside_an_adapter_is_fetched_with_it(
    make_llm, hub, adapter, tmp_path, warnings
):
    (tmp_path / "a/config.json").write_text(json.dumps({"rope_scaling": LINEAR}))
    hub.publish("org/sql", adapter.path)
    llm = make_llm(download_dir=str(tmp_path / "cache"))
    for path in "org/sql", f"file://{adapter.path}":
        [line] = warnings(llm, LoRARequest("a", 1, path))
        assert "rotary" in line
