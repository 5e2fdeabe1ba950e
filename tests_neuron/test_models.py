"""The SDK computes the model that transformers does, or the model is refused."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import Oracle, edit_json, random_prompts, save_adapter, save_model
from tests.support.families import WINDOW, rewrite_weights, save_family
from tests_neuron.support import check_tokens, check_traffic, start, unscored

NO_WINDOW = {"use_sliding_window": False}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def save(family, folder, settings):
    """Some keys go in as checkpoints spell them, which not every transformers would save."""
    raw = {key: value for key, value in settings.items() if key.startswith(("rope", "pad"))}
    model = save_family(family, folder, **{k: v for k, v in settings.items() if k not in raw})
    if raw:
        path = Path(model, "config.json")
        config = json.loads(path.read_text())
        config.pop("rope_parameters", None)
        path.write_text(json.dumps(config | {"rope_theta": 10000.0} | raw))
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3, "rope_theta": 500.0}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
        ("llama", {"rope_scaling": YARN, "hidden_act": "gelu"}),
        ("llama", {"sliding_window": 4}),  # transformers ignores it there.
        ("llama", {"pad_token_id": -1}),
        ("mistral", {}),
        ("qwen2", NO_WINDOW),
        ("qwen2", {"sliding_window": 64}),
        ("qwen3", NO_WINDOW | {"tie_word_embeddings": True}),
    ],
)
def test_each_family_on_nxdi(nxdi, tmp_path, family, settings):
    model = save(family, tmp_path / "model", settings)
    adapters = [save_adapter(model, tmp_path / "adapter")]
    oracle = Oracle(model)
    if family == "llama" and "sliding_window" in settings:
        oracle = Oracle(save_model(tmp_path / "same weights"))
    check_traffic(start(model, adapters), oracle, adapters, scored=True)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3}),
        ("mistral", {"rope_theta": 500.0, "sliding_window": 64}),
    ],
)
def test_each_family_on_transformers_neuronx(tnx, tmp_path, family, settings):
    model = save(family, tmp_path, settings)
    check_traffic(start(model, tensor_parallel_size=2), Oracle(model), [], scored=True)


@pytest.mark.parametrize(
    ("framework", "family", "settings", "cause"),
    [
        ("nxdi", "phi", {}, "not used for PhiForCausalLM, only LlamaForCausalLM"),
        ("nxdi", "qwen2", {}, f"sliding_window.*max_model_len to {WINDOW} or less"),
        ("nxdi", "qwen2", NO_WINDOW | {"rope_scaling": YARN}, "rope_scaling"),
        ("nxdi", "qwen2", NO_WINDOW | {"head_dim": 20}, "head_dim"),
        ("nxdi", "qwen3", NO_WINDOW | {"attention_bias": True}, "biased projections"),
        ("tnx", "qwen2", NO_WINDOW, "not used for Qwen2ForCausalLM"),
        ("tnx", "llama", {"mlp_bias": True}, "biased projections"),
        ("tnx", "llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("tnx", "llama", {"head_dim": 20}, "head_dim"),
        ("tnx", "mistral", {"rope_scaling": LLAMA3, "sliding_window": None}, "rope_scaling"),
        ("tnx", "mistral", {}, "sliding_window"),
    ],
)
def test_what_the_sdk_would_ignore_is_refused_without_the_weights(
    request, tmp_path, framework, family, settings, cause
):
    request.getfixturevalue(framework)
    model = save(family, tmp_path, settings)
    Path(model, "model.safetensors").unlink()
    with pytest.raises(ValueError, match=cause):
        start(model)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3", NO_WINDOW), ("llama", {"attention_bias": True})]
)
def test_some_models_take_lora_from_0_8(nxdi, tmp_path, family, settings):
    nxdi.__version__, model = "0.7.0", save(family, tmp_path / "model", settings)
    with pytest.raises(ValueError, match=r"Upgrade it to 0\.8"):
        start(model, [save_adapter(model, tmp_path / "adapter")])
    check_traffic(start(model), Oracle(model), [])


def test_heads_must_suit_the_cores(nxdi, model, adapters, oracle):
    with pytest.raises(ValueError, match="a multiple of the 2 key and value heads"):
        start(model, tensor_parallel_size=3)
    with pytest.raises(ValueError, match="divisor of the model's 6 attention heads"):
        start(model, adapters, tensor_parallel_size=4)
    check_traffic(start(model, tensor_parallel_size=4), oracle, [])


def test_sharding_that_only_some_targets_bear(nxdi, model, adapters, oracle):
    everywhere, on_q_and_v = adapters[:1], adapters[1:2]
    split = {"overrides": {"sequence_parallel_enabled": True}, "tensor_parallel_size": 2}
    for cause, settings in ("sequence_par", split), ("intermediate", {"tensor_parallel_size": 6}):
        with pytest.raises(ValueError, match=cause):
            start(model, everywhere, **settings)
        check_traffic(start(model, on_q_and_v, **settings), oracle, on_q_and_v)


@pytest.mark.parametrize("chip", ["trn1", "trn2"])
def test_a_window_wider_than_the_default_buckets(built, nxdi, monkeypatch, tmp_path, chip):
    nxdi.__version__ = "0.8.0"
    monkeypatch.setattr("torch_neuronx.utils.CHIP", chip)
    model = save_family("mistral", tmp_path / "m", sliding_window=200, max_position_embeddings=4096)
    outputs = start(model, max_model_len=4096).generate(random_prompts([1, 195, 300]), unscored())
    check_tokens(Oracle(model), outputs, [None] * 3)
    assert built[0].neuron_config.context_encoding_buckets == [256, 512, 1024, 2048, 4096]
    with pytest.raises(ValueError, match=r"at least the model's sliding_window \(200\)"):
        start(model, overrides={"max_context_length": 128}, max_model_len=4096)


@pytest.mark.parametrize("framework", ["nxdi", "tnx"])
def test_hf_overrides_reach_the_sdk(request, model, tmp_path, framework):
    request.getfixturevalue(framework)
    expected = Oracle(save("llama", tmp_path, {"rope_theta": 50.0}))
    check_traffic(start(model, hf_overrides={"rope_theta": 50.0}), expected, [])


@pytest.mark.parametrize("framework", ["nxdi", "tnx"])
@pytest.mark.parametrize("saved", ["the head alone", "a different head", "a BOM"])
def test_checkpoints_as_they_are_saved(request, tmp_path, framework, saved):
    request.getfixturevalue(framework)
    model = save_model(tmp_path, tie_word_embeddings=saved == "the head alone")
    oracle, config = Oracle(model), tmp_path / "config.json"
    oracle.model()
    if saved == "the head alone":
        renamed = {"model.embed_tokens.weight": "lm_head.weight"}
        rewrite_weights(model, lambda weights: {renamed.get(k, k): v for k, v in weights.items()})
    elif saved == "a different head":
        edit_json(config, tie_word_embeddings=True)
    else:
        config.write_text(config.read_text(), "utf-8-sig")
    check_traffic(start(model), oracle, [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: {k: v for k, v in w.items() if "1.mlp.up" not in k}, "has no tensor"),
        (lambda w: w | {"lm_head.weight": torch.ones(3, 72)}, "config.json implies"),
    ],
)
def test_a_bad_checkpoint_is_found_before_the_compile(built, tmp_path, change, cause):
    rewrite_weights(model := save_model(tmp_path / "model"), change)
    with pytest.raises(ValueError, match=cause):
        start(model)
    assert not built
