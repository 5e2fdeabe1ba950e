"""The short cut for a known layout gives what the reader gives, or leaves the file to it."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import copy_adapter, edit_json
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.lora.layouts import PlainAdapter
from vllm_lora.lora.loader import AdapterLoader, readable_limit
from vllm_lora.lora.peft_format.tensor_file import bits
from vllm_lora.lora.sources import local
from vllm_lora.model_loader.info import describe_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEY = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"


@pytest.fixture(scope="module")
def make_loader(model):
    info = describe_model(EngineArgs(model).create_engine_config().model)

    def make(**settings):
        config = EngineArgs(model, enable_lora=True, **settings).create_engine_config()
        return AdapterLoader(info, config.model, config.lora, readable_limit())

    return make


def load(loader, path):
    contents = loader.read(local.locate(path), iter)
    return contents, loader.pack(contents, iter)


def rewrite(path, override):
    tensors = {key: tensor.clone() for key, tensor in load_file(path / WEIGHTS).items()}
    save_file(override(tensors), path / WEIGHTS, {"format": "pt"})


@pytest.fixture
def taught(make_loader, adapters, tmp_path):
    """A loader that knows the layout of the adapter in `tmp_path`."""
    loader = make_loader()
    load(loader, copy_adapter(adapters[0], tmp_path).path)
    rewrite(tmp_path, lambda tensors: tensors)
    assert isinstance(load(loader, tmp_path)[0], PlainAdapter)
    return loader


@pytest.mark.parametrize("index", range(3))
def test_other_values_in_a_known_layout(make_loader, adapters, tmp_path, monkeypatch, index):
    monkeypatch.setattr("vllm_lora.lora.layouts._CHUNK_VALUES", 1000)
    loader = make_loader()
    first, _ = load(loader, copy_adapter(adapters[index], tmp_path).path)
    rewrite(tmp_path, lambda tensors: {key: torch.randn_like(t) for key, t in tensors.items()})
    targets = json.loads((tmp_path / CONFIG).read_text())["target_modules"]
    edit_json(tmp_path / CONFIG, target_modules=targets[::-1], lora_dropout=0.3)
    (quick, ours), (full, expected) = load(loader, tmp_path), load(make_loader(), tmp_path)
    assert isinstance(quick, PlainAdapter) and not isinstance(full, PlainAdapter)
    assert first.digest != quick.digest == full.digest and quick.vocab_size == full.vocab_size
    assert ours.data.dtype == expected.data.dtype and ours.overrides is expected.overrides is None
    assert bits(ours.data).tolist() == bits(expected.data).tolist()
    for table in "offsets", "ranks", "scales":
        assert getattr(ours, table).tolist() == getattr(expected, table).tolist()


def test_the_digest_keeps_its_value(make_loader, adapters, tmp_path):
    """It is part of the key of compiled Neuron models on disk."""
    copy_adapter(adapters[1], tmp_path)
    rewrite(tmp_path, lambda tensors: {key: torch.ones_like(t) for key, t in tensors.items()})
    loader = make_loader()
    assert [load(loader, tmp_path)[0].digest[:16] for _ in range(2)] == ["509053619e84050f"] * 2


def resize(by):
    return lambda path: os.truncate(path / WEIGHTS, (path / WEIGHTS).stat().st_size + by)


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        (f"{KEY}' holds NaN", lambda path: rewrite(path, lambda t: t | {KEY: t[KEY] / 0})),
        ("truncated", resize(-1)),
        ("truncated", resize(1)),
        ("has rank 3", lambda path: edit_json(path / CONFIG, r=4)),
        ("use_next_thing", lambda path: edit_json(path / CONFIG, use_next_thing=True)),
        ("new_embeddings", lambda path: (path / "new_embeddings.safetensors").touch()),
    ],
)
def test_faults_are_still_named(taught, tmp_path, message, damage):
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(taught, tmp_path)


def test_an_untrained_adapter_is_still_warned_of(taught, tmp_path, caplog):
    rewrite(tmp_path, lambda tensors: {k: t * ("lora_A" in k) for k, t in tensors.items()})
    load(taught, tmp_path)
    assert "changes nothing" in caplog.text


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"lora_dtype": "float16"}, lambda t: t),
        ({}, lambda t: t | {KEY: t[KEY].half()}),
        ({}, lambda t: t | {KEY: t[KEY].double()}),
        ({}, lambda t: t | {f"_orig_mod.{KEY}": t[KEY].clone()}),
    ],
    ids=["converted", "mixed types", "float64", "saved twice"],
)
def test_a_file_that_needs_more_than_a_copy(make_loader, adapters, tmp_path, settings, override):
    loader = make_loader(**settings)
    copy_adapter(adapters[0], tmp_path)
    rewrite(tmp_path, override)
    assert not any(isinstance(load(loader, tmp_path)[0], PlainAdapter) for _ in range(2))


def test_few_layouts_are_kept(taught, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_lora.lora.layouts._MAX_KEPT", 2)
    was_known = []
    for alpha in 101, 102, 101, 103, 101, 102:
        edit_json(tmp_path / CONFIG, lora_alpha=alpha)
        was_known.append(isinstance(load(taught, tmp_path)[0], PlainAdapter))
    assert was_known == [False, False, True, False, True, False]
