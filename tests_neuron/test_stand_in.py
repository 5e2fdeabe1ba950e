"""The stand-in equals Transformers and PEFT when used well, and punishes each known misuse."""

import copy
import json
import shutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import (
    VOCAB_SIZE,
    Oracle,
    copy_adapter,
    edit_json,
    random_prompts,
    save_adapter,
    save_model,
)
from tests.support.families import WINDOW, rewrite_weights, save_family

LENGTH = 64
PROMPTS = random_prompts([20, 7, 14])
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
LLAMA3 = {
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
}
LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
NO_WINDOW = {"use_sliding_window": False}


def part(name):
    return import_module(f"neuronx_distributed_inference.{name}")


def model_class(family):
    module = part(f"models.{family}.modeling_{family}")
    return getattr(module, f"Neuron{family.title()}ForCausalLM")


def configure(folder, family="llama", **keywords):
    cls = model_class(family)
    defaults = {"batch_size": 3, "ctx_batch_size": 1, "is_continuous_batching": True}
    defaults |= {"seq_len": LENGTH, "enable_bucketing": True, "torch_dtype": "float32"}
    hook = part("utils.hf_adapter").load_pretrained_config(folder)
    return cls.get_config_cls()(
        cls.get_neuron_config_cls()(**defaults | keywords), load_config=hook
    )


def lora(adapters, **keywords):
    return {"batch_size": 3, "lora_ckpt_paths": {a.name: str(a.path) for a in adapters}} | keywords


def padded(prompts, width=None):
    width = width or max(map(len, prompts))
    rows = [prompts, [list(range(len(prompt))) for prompt in prompts]]
    return [torch.tensor([row + [0] * (width - len(row)) for row in each]) for each in rows]


def last(sequences):
    ids, positions = [s[-1:] for s in sequences], [[len(s) - 1] for s in sequences]
    return [torch.tensor(ids), torch.tensor(positions)]


def call(neuron, inputs, slots, indices=None, params=(1, 1, 1)):
    ids, positions = inputs
    if not hasattr(neuron, "compile"):
        return SimpleNamespace(logits=neuron(ids, positions, torch.tensor(slots))[:, None])
    return neuron(
        input_ids=ids,
        position_ids=positions,
        seq_ids=torch.tensor(slots),
        sampling_params=torch.tensor([params] * len(ids)).float(),
        adapter_ids=indices and torch.tensor(indices),
    )


def matches(output, oracle, sequences, adapters=None):
    """For each row, whether its logits are the oracle's."""
    rows = zip(output.logits, sequences, adapters or [None] * len(sequences), strict=True)
    return [
        torch.allclose(logits[0, :VOCAB_SIZE], oracle.logits(sequence, adapter)[-1], atol=1e-3)
        for logits, sequence, adapter in rows
    ]


def follows(neuron, oracle, adapter=None, prompt=PROMPTS[0]):
    """Whether a prefill and the decode after it are both right."""
    first = matches(call(neuron, padded([prompt]), [1]), oracle, [prompt], [adapter])
    longer = [[*prompt, 5]]
    return all(first + matches(call(neuron, last(longer), [1]), oracle, longer, [adapter]))


def extended(prompts):
    return [[*prompt, 5] for prompt in prompts]


def save_plain(model, folder, seed=0, **settings):
    """For "all-linear", PEFT lists each module by its full path, which the SDK does not match."""
    return save_adapter(model, folder, seed, **{"target_modules": LINEARS} | settings)


@pytest.fixture(scope="module")
def adapters(adapters, model, tmp_path_factory):
    return [save_plain(model, tmp_path_factory.mktemp("plain") / "rank3", r=3), *adapters[1:]]


@pytest.fixture
def start(nxdi, model, tmp_path):
    def start(folder=model, family="llama", draft=None, **keywords):
        config, cls = configure(folder, family, **keywords), model_class(family)
        if draft:
            draft_config = configure(draft, family, **keywords)
            draft_config.neuron_config = nc = copy.deepcopy(config.neuron_config)
            nc.enable_fused_speculation, nc.speculation_length = False, 0
            fused = part("models.config").FusedSpecNeuronConfig
            config.fused_spec_config = fused(cls._model_cls, draft_config, draft)
        neuron = cls(folder, config)
        neuron.compile(tmp_path / "compiled")
        neuron.load(tmp_path / "compiled")
        return neuron

    return start


@pytest.mark.parametrize(
    ("family", "cls", "settings", "is_honoured"),
    [
        ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}, True),
        ("llama", "llama", {"tie_word_embeddings": True, "hidden_act": "gelu"}, True),
        ("llama", "llama", LLAMA3, True),
        ("llama", "llama", YARN, True),
        ("mistral", "llama", {"head_dim": 12}, True),
        ("mistral", "mistral", {}, True),
        ("qwen2", "qwen2", NO_WINDOW, True),
        ("qwen3", "qwen3", NO_WINDOW, True),
        ("qwen2", "qwen2", {}, False),
        ("qwen3", "qwen3", {}, False),
        ("qwen2", "qwen2", NO_WINDOW | LINEAR, False),
        ("qwen3", "qwen3", NO_WINDOW | {"attention_bias": True}, False),
    ],
)
def test_each_class_honours_only_what_it_reads(start, tmp_path, family, cls, settings, is_honoured):
    folder = save_family(family, tmp_path / "model", **copy.deepcopy(settings))
    assert follows(start(folder, cls), Oracle(folder)) == is_honoured


def test_a_mixed_batch_equals_peft(start, oracle, adapters):
    neuron = start(lora_config=lora(adapters, enable_base_model_only=True))
    chosen, indices = [adapters[2], None, adapters[0]], [3, 0, 1]
    assert neuron.lora_model_manager.convert_adapter_id_to_index(adapters[2].name) == 3
    output = call(neuron, padded(PROMPTS), [0, 1, 2], indices)
    assert all(matches(output, oracle, PROMPTS, chosen))
    output = call(neuron, last(extended(PROMPTS)), [0, 1, 2], [2, 2, 2])  # Decode ignores these.
    assert all(matches(output, oracle, extended(PROMPTS), chosen))
    assert [c["adapter_ids"].tolist() for c in neuron.calls] == [indices, [2, 2, 2]]


def test_with_no_sampler_the_mask_for_padding_falls_on_real_tokens(start):
    logits = call(start(tp_degree=2), padded(PROMPTS), [0, 1, 2]).logits
    assert logits.shape == (3, 1, VOCAB_SIZE)
    assert (logits[0, 0] < -1e30).nonzero().flatten().tolist() == [VOCAB_SIZE - 1]


def test_weights_are_rounded_to_the_dtype(start, oracle, tmp_path):
    rounded = Oracle(save_model(tmp_path / "model", torch.bfloat16))
    neuron = start(torch_dtype="bfloat16")
    assert follows(neuron, rounded) and not follows(neuron, oracle)


def test_a_checkpoint_is_read_as_the_sdk_reads_it(start, model, oracle, tmp_path):
    folder = Path(save_model(tmp_path / "model", max_shard_size="100KB"))
    assert follows(start(folder), oracle)
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    save_file({n: t.clone() for n, t in (load_file(first) | load_file(second)).items()}, first)
    with pytest.raises(ValueError, match="repeats"):
        start(folder)
    shutil.copy(Path(model, "model.safetensors"), folder)
    assert follows(start(folder), oracle)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert not follows(start(folder), oracle)
    edit_json(folder / "config.json", intermediate_size=99)
    with pytest.raises(RuntimeError, match="shape"):
        start(folder)
    edit_json(folder / "config.json", intermediate_size=100, mlp_bias=True)
    with pytest.raises(RuntimeError, match="lacks"):
        start(folder)


def test_weights_come_from_the_folder_that_the_config_names(nxdi, model, oracle, tmp_path):
    neuron = model_class("llama")(tmp_path, configure(model, on_cpu=True))
    neuron.to_cpu()
    assert follows(neuron, oracle)


def test_unknown_keywords_only_warn(start, adapters, caplog):
    buckets = [32, 16]
    neuron = start(lora_serving_config=lora(adapters), context_encoding_buckets=buckets)
    assert "lora_serving_config" in caplog.text and not hasattr(neuron, "lora_model_manager")
    assert buckets == [16, 32] and "lora_serving_config" in neuron.neuron_config.given


def test_the_lora_config_grows_and_refuses(nxdi, adapters, tmp_path):
    cls = part("modules.lora_serving").LoraServingConfig
    config = cls(**lora(adapters[1:], target_modules=["q_proj"], enable_base_model_only=True))
    assert (config.max_loras, config.max_lora_rank, len(config.target_modules)) == (3, 40, 5)
    for keywords, error in [
        ({"rank": 4}, TypeError),
        ({"lora_ckpt_paths": {"a": tmp_path}}, FileNotFoundError),
        ({"lora_ckpt_paths": [f"a:{tmp_path}/absent"]}, FileNotFoundError),
        ({"dynamic_multi_lora": True}, NotImplementedError),
    ]:
        with pytest.raises(error):
            cls(**keywords)
    nxdi.__version__ = "0.8.0"
    with pytest.raises(TypeError):
        cls(enable_base_model_only=False)


def test_index_zero_is_the_first_adapter_and_spare_slots_are_zero(start, oracle, adapters):
    neuron = start(lora_config=lora(adapters[1:2], max_loras=2))
    assert follows(neuron, oracle, adapters[1])
    assert all(matches(call(neuron, padded(PROMPTS[:1]), [0], [1]), oracle, PROMPTS[:1]))
    with pytest.raises(ValueError, match="adapter_ids"):
        call(neuron, padded(PROMPTS[:1]), [0], [2])
    with pytest.raises(ValueError, match="max_loras"):
        neuron.lora_model_manager.convert_adapter_ids_to_indices([adapters[1].name] * 3, 3)
    with pytest.raises(KeyError):
        neuron.lora_model_manager.convert_adapter_id_to_index("absent")


def test_a_buffer_of_one_row_gives_all_rows_the_last_adapter(start, oracle, adapters):
    neuron = start(lora_config=lora(adapters, batch_size=1))
    call(neuron, padded(PROMPTS), [0, 1, 2], [0, 1, 2])
    output = call(neuron, last(extended(PROMPTS)), [0, 1, 2], [0, 1, 2])
    assert matches(output, oracle, extended(PROMPTS), adapters) == [False, False, True]


@pytest.mark.parametrize(("batch_size", "expected"), [(3, [False, False, True]), (4, [True] * 3)])
def test_only_a_partial_decode_honours_seq_ids(start, oracle, adapters, batch_size, expected):
    neuron = start(batch_size=batch_size, lora_config=lora(adapters, batch_size=batch_size))
    assert all(
        matches(call(neuron, padded(PROMPTS), [1, 0, 2], [0, 1, 2]), oracle, PROMPTS, adapters)
    )
    output = call(neuron, last(extended(PROMPTS)), [1, 0, 2])
    assert matches(output, oracle, extended(PROMPTS), adapters) == expected


@pytest.mark.parametrize(
    ("family", "masked", "left_out", "survives"),
    [("llama", False, 0, False), ("llama", True, 0, True), ("mistral", True, 1, False)],
)
def test_a_decode_writes_into_slots_left_out(start, tmp_path, family, masked, left_out, survives):
    folder = save_family(family, tmp_path / "model")
    neuron, sequences = start(folder, family, apply_seq_ids_mask=masked), extended(PROMPTS)
    call(neuron, padded(PROMPTS), [0, 1, 2])
    call(neuron, last([sequences[2]]), [2])
    output = call(neuron, last([sequences[left_out]]), [left_out])
    assert matches(output, Oracle(folder), [sequences[left_out]]) == [survives]


def test_a_one_token_prompt_must_go_alone_at_full_width(start, oracle):
    neuron = start()
    assert all(matches(call(neuron, padded([[9]], LENGTH), [0]), oracle, [[9]]))
    for width in 1, 2, LENGTH - 1:
        assert not any(matches(call(neuron, padded([[9]], width), [0]), oracle, [[9]]))
    both = [[9], PROMPTS[0]]
    assert matches(call(neuron, padded(both, LENGTH), [0, 1]), oracle, both) == [False, True]


def test_one_position_of_zero_makes_the_whole_call_a_prefill(start, oracle):
    neuron, both = start(), [[*PROMPTS[0], 5], [9]]
    call(neuron, padded(PROMPTS[:1]), [0])
    assert not any(matches(call(neuron, last(both), [0, 1]), oracle, both))


def test_bad_calls_raise(start, model):
    neuron, (ids, positions) = start(context_encoding_buckets=[32]), padded(PROMPTS[:2])
    for inputs, slots, message in [
        ((ids, positions), [1, 1], "repeated"),
        ((ids, positions), [0, 3], "slot is outside"),
        ((ids, positions), [0], "shape"),
        ((ids.float(), positions), [0, 1], "dtype"),
        ((ids + VOCAB_SIZE, positions), [0, 1], "input_ids is outside"),
        ((ids, positions + 1), [0, 1], "one token"),
        (padded([[5] * 33]), [0], "largest bucket"),
        (last([[5] * (LENGTH + 1)]), [0], "position is outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(neuron, inputs, slots)
    with pytest.raises(ValueError, match="sampling_params"):
        neuron(ids, position_ids=positions)
    with pytest.raises(RuntimeError, match="before load"):
        call(model_class("llama")(model, configure(model)), (ids, positions), [0, 1])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ctx_batch_size": 3}, "ctx_batch_size"),
        ({"output_logits": True}, "needs a sampler"),
        ({"sequence_parallel_enabled": True, "tp_degree": 3}, "does not divide"),
        ({"lora_config": {"target_modules": ["q_proj"]}, "tp_degree": 4}, "padded heads"),
        ({"lora_config": {"target_modules": ["q_proj"], "batch_size": 2}}, "buffer"),
        ({"lora_config": {"target_modules": ["q_proj", "lm_head"]}}, "lm_head"),
        ({"lora_config": {"target_modules": ["self_attn.q_proj"]}}, "no module matches"),
        ({"lora_config": {"target_modules": ["up_proj"]}, "family": "mistral"}, "adapter_ids"),
    ],
)
def test_a_failed_compilation_leaves_only_the_config(start, tmp_path, keywords, message):
    with pytest.raises((ValueError, TypeError, AssertionError), match=message):
        start(**keywords)
    assert [file.name for file in (tmp_path / "compiled").iterdir()] == ["neuron_config.json"]


def test_some_configs_fail_to_trace(nxdi, monkeypatch, model, tmp_path):
    monkeypatch.setattr("torch_neuronx.utils.CHIP", "trn1")
    for fields, message in [({"head_dim": None}, "head_dim"), ({"sliding_window": 9}, "trn1")]:
        config = configure(model, seq_len=4096)
        vars(config).update(fields)
        with pytest.raises((TypeError, AssertionError), match=message):
            model_class("llama")(model, config).compile(tmp_path)


def test_release_0_7_cannot_adapt_qwen_or_a_biased_layer(start, nxdi, tmp_path):
    folder, config = save_model(tmp_path / "m", attention_bias=True), {"target_modules": ["q_proj"]}
    nxdi.__version__ = "0.8.0"
    start(folder, lora_config=config), start(folder, "qwen2", lora_config=config)
    nxdi.__version__ = "0.7.0"
    with pytest.raises(RuntimeError, match="bias"):
        start(folder, lora_config=config)
    with pytest.raises(TypeError, match="adapter_ids"):
        start(folder, "qwen2", lora_config=config)


def test_artifacts(start, model, adapters, tmp_path, monkeypatch):
    monkeypatch.setenv("BASE_COMPILE_WORK_DIR", str(tmp_path / "scratch"))
    neuron, cls = start(lora_config=lora(adapters)), model_class("llama")
    assert neuron.compiled_to == [neuron.loaded_from] and any((tmp_path / "scratch").iterdir())
    saved = json.loads((neuron.loaded_from / "neuron_config.json").read_text())
    assert list(saved) == sorted(saved)
    reloaded = cls(neuron.loaded_from)
    reloaded.load(neuron.loaded_from)
    managers = neuron.lora_model_manager, reloaded.lora_model_manager
    assert [m.convert_adapter_id_to_index("rank3") for m in managers] == [0, 1]
    with pytest.raises(RuntimeError, match="another graph"):
        cls(model, configure(model, lora_config=lora(adapters[:2]))).load(neuron.loaded_from)
    with pytest.raises(ValueError, match="does not exist"):
        neuron.load(tmp_path / "scratch")


@pytest.mark.parametrize("is_stored", [False, True])
def test_stored_weights_outlive_a_change_of_adapter(start, model, oracle, tmp_path, is_stored):
    old, new = (save_plain(model, tmp_path / str(seed), seed) for seed in range(2))
    folder = start(lora_config=lora([old]), save_sharded_checkpoint=is_stored).loaded_from
    config = configure(model, lora_config=lora([new]), save_sharded_checkpoint=is_stored)
    neuron = model_class("llama")(model, config)
    neuron.load(folder)
    assert follows(neuron, oracle, old if is_stored else new)


def test_the_sampler(start, oracle):
    def drawn(params, **config):
        neuron = start(on_device_sampling_config=config)
        outputs = [call(neuron, padded([prompt] * 3), [0, 1, 2], None, params) for _ in range(15)]
        assert outputs[0].logits is None and outputs[0].tokens.dtype == torch.int32
        return {token for output in outputs for token in output.tokens.tolist()}

    prompt = PROMPTS[1]
    probabilities, ranked = oracle.logits(prompt)[-1].softmax(-1).sort(descending=True)
    torch.manual_seed(0)
    assert drawn((50, 1, 1)) == drawn((1, 1, 1), dynamic=True) == {ranked[0].item()}
    assert drawn((3, 1, 1), dynamic=True) == set(ranked[:3].tolist())
    into_the_third = (probabilities[:3].sum() - probabilities[2] / 2) / probabilities[:256].sum()
    assert drawn((256, into_the_third, 1), dynamic=True) == set(ranked[:2].tolist())
    assert len(drawn((-1, 1, 0.1), dynamic=True)) > 30
    for params in (257, 1, 1), (1.5, 1, 1), (1, 0, 1), (1, 1, -1), (0, 1, 0), (1, 1, 0):
        with pytest.raises(ValueError, match=r"top_|temperature"):
            drawn(params, dynamic=True)
    assert follows(start(on_device_sampling_config={}, output_logits=True), oracle)


def speculating(**keywords):
    fused = {"enable_fused_speculation": True, "speculation_length": 4}
    return fused | {"on_device_sampling_config": {}} | keywords


@pytest.mark.parametrize(("version", "filler"), [("0.7.0", 0), ("0.9.0", -1)])
def test_speculation_gives_the_targets_tokens(start, nxdi, oracle, tmp_path, version, filler):
    nxdi.__version__, draft = version, save_model(tmp_path / "draft")
    rewrite_weights(draft, lambda ws: {n: w + 0.01 * torch.randn_like(w) for n, w in ws.items()})
    neuron, sequences, counts = start(draft=draft, **speculating()), copy.deepcopy(PROMPTS), set()
    for step in range(8):
        output = call(neuron, last(sequences) if step else padded(sequences), [0, 1, 2])
        accepted, _, _, positions = output.fused_outputs
        for sequence, row, position in zip(sequences, accepted.tolist(), positions, strict=True):
            count = position.item() + 1 - len(sequence)
            assert row[count:] == [filler] * (4 - count)
            sequence += row[:count]
            counts.add(count)
    assert counts == {1, 2, 3, 4} and not hasattr(output, "tokens")
    for prompt, sequence in zip(PROMPTS, sequences, strict=True):
        expected = oracle.logits(sequence[:-1]).argmax(-1)[len(prompt) - 1 :]
        assert sequence[len(prompt) :] == expected.tolist()
    call(neuron, last([[5] * (LENGTH - 3)]), [0])
    with pytest.raises(ValueError, match="largest bucket"):
        call(neuron, last([[5] * (LENGTH - 2)]), [0])


def test_what_speculation_cannot_be_combined_with(start, model, adapters, tmp_path):
    windowed = save_family("mistral", tmp_path / "model")
    for keywords, message in [
        ({"lora_config": lora(adapters)}, "adapter_ids"),
        ({"on_device_sampling_config": None}, "sampler"),
        ({"context_encoding_buckets": [4, LENGTH]}, "bucket"),
        ({"speculation_length": 1}, "at least 2"),
        ({"folder": windowed, "draft": windowed, "family": "mistral"}, "sliding window"),
    ]:
        with pytest.raises((ValueError, TypeError, AssertionError), match=message):
            start(**speculating(draft=model) | keywords)


@pytest.mark.parametrize(
    ("settings", "is_honoured"),
    [
        ({"use_rslora": True}, True),
        ({"rank_pattern": {"q_proj": 8}}, True),
        ({"alpha_pattern": {"q_proj": 32}}, False),
        ({"use_dora": True}, False),
        ({"modules_to_save": ["norm"]}, False),
        ({"target_modules": ["q_proj", "embed_tokens"]}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapter_features_are_ignored(start, model, oracle, tmp_path, settings, is_honoured):
    adapter = save_plain(model, tmp_path / "adapter", **settings)
    assert follows(start(lora_config=lora([adapter])), oracle, adapter) == is_honoured


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"r": 1}, IndexError),
        ({"rank_pattern": {"q_proj": 17}}, RuntimeError),
        ({"target_modules": ".*q_proj"}, ValueError),
        ({"target_modules": "all-linear"}, ValueError),
        ({"lora_bias": True}, IndexError),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_some_adapters_fail_to_load(start, model, tmp_path, settings, error):
    with pytest.raises(error):
        start(lora_config=lora([save_plain(model, tmp_path / "adapter", **settings)]))


def test_a_stray_file_or_fused_qkv_empties_an_adapter(start, oracle, adapters, tmp_path):
    assert follows(start(lora_config=lora(adapters[1:]), fused_qkv=True), oracle)
    adapter = copy_adapter(adapters[1], tmp_path / "adapter")
    save_file({"rows": torch.ones(2)}, tmp_path / "adapter" / "a.safetensors")
    assert follows(start(lora_config=lora([adapter])), oracle)


@pytest.mark.parametrize(
    "keywords",
    [
        {"torch_dtype": "float16"},
        {"torch_dtype": "bfloat16", "tp_degree": 2},
        {"speculation_length": 4},
    ],
)
def test_what_the_cpu_mode_refuses(nxdi, model, keywords):
    with pytest.raises(NotImplementedError):
        model_class("llama")(model, configure(model, on_cpu=True, **keywords)).to_cpu()


def build_tnx(folder, family="llama", **keywords):
    config = import_module("transformers_neuronx.config")
    module = import_module(f"transformers_neuronx.{family}.model")
    batching = config.ContinuousBatchingConfig(batch_size_for_shared_caches=3)
    return getattr(module, f"{family.title()}ForSampling").from_pretrained(
        folder,
        batch_size=3,
        n_positions=[LENGTH],
        context_length_estimate=[LENGTH],
        neuron_config=config.NeuronConfig(continuous_batching=batching, **keywords),
    )


@pytest.mark.parametrize(
    ("family", "settings", "length", "is_honoured"),
    [
        ("llama", LLAMA3 | {"tie_word_embeddings": True}, 20, True),
        ("llama", {"attention_bias": True}, 20, False),
        ("llama", {"hidden_act": "gelu"}, 20, False),
        ("mistral", {}, WINDOW, True),
        ("mistral", {}, WINDOW + 1, False),
    ],
)
def test_tnx_honours_only_what_it_reads(tnx, tmp_path, family, settings, length, is_honoured):
    folder = save_family(family, tmp_path, **copy.deepcopy(settings))
    neuron = build_tnx(folder, family, cache_layout="BSH")
    neuron.to_neuron()
    assert follows(neuron, Oracle(folder), prompt=PROMPTS[0][:length]) == is_honoured


def test_tnx_spoils_the_slots_that_a_decode_leaves_out(tnx, model, oracle):
    neuron, prompts = build_tnx(model), [[9], *PROMPTS[1:]]
    neuron.to_neuron()
    sequences = extended(prompts)
    assert all(matches(call(neuron, padded(prompts), [2, 0, 1]), oracle, prompts))
    assert all(matches(call(neuron, last(sequences[:2]), [2, 0]), oracle, sequences[:2]))
    assert not any(matches(call(neuron, last(sequences[2:]), [1]), oracle, sequences[2:]))
    call(neuron, padded(prompts[1:2]), [0])
    call(neuron, padded([[9]]), [2])  # Width 1 is a decode, even at position 0.
    assert not any(matches(call(neuron, last(sequences[1:2]), [0]), oracle, sequences[1:2]))


def test_what_tnx_refuses(tnx, model, tmp_path):
    with pytest.raises(AssertionError, match="lora_config"):
        build_tnx(model, lora_config={})
    with pytest.raises(RuntimeError, match="to_neuron"):
        call(build_tnx(model), padded(PROMPTS), [0, 1, 2])
    with pytest.raises(ValueError, match="rope"):
        build_tnx(save_model(tmp_path, **copy.deepcopy(LINEAR)))
    with pytest.raises(ValueError, match="sliding window"):
        build_tnx(save_family("mistral", tmp_path), "mistral").to_neuron()
