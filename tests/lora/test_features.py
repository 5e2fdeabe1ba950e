"""Each feature beyond plain LoRA gives PEFT's result, whatever shares its batch."""

import functools
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import (
    VOCAB_SIZE,
    Oracle,
    copy_adapter,
    edit_json,
    greedy,
    random_prompts,
    save_adapter,
    scaled,
    tokens_of,
    train,
)
from tests.support.families import FAMILIES, save_family
from tests.support.features import (
    EMBED,
    FEWER,
    GROUPS,
    HEAD,
    MORE,
    TOKENS,
    on,
    prompt_for,
    save_group,
    whole_batch,
)
from tests.support.internals import core_of, store_of
from vllm_lora import LLM, SamplingParams
from vllm_lora.exceptions import GenerationError
from vllm_lora.lora.request import LoRARequest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(group):
        model, plain, features = save_group(group, tmp_path_factory.mktemp(group))
        return model, Oracle(model), plain, features

    return save


def serve(model, **settings):
    return LLM(model, enable_lora=True, device="cpu", **settings)


def weights_of(llm, adapter):
    engine = llm.llm_engine
    return store_of(engine).fetch(core_of(engine).lora_manager.resolve(adapter))


@pytest.mark.parametrize(("group", "name"), [(g, name) for g in GROUPS for name in GROUPS[g]])
def test_a_feature_beside_a_plain_adapter_and_a_base_row(saved, group, name, steps):
    model, oracle, plain, features = saved(group)
    chosen = [plain, features[name], None, scaled(features[name], 0.5)]
    own = prompt_for(GROUPS[group][name], 15)
    prompts = [prompt_for({}, 3), own, prompt_for({}, 9), own]
    outputs = serve(model).generate(prompts, greedy(6, prompt_logprobs=0), lora_request=chosen)
    oracle.check(outputs, chosen)
    assert {len(step) for step in steps} == {4}
    scores = [
        at[token].logprob for token, at in zip(own[1:], outputs[1].prompt_logprobs[1:], strict=True)
    ]
    expected = oracle.logits(own, features[name]).log_softmax(-1)[range(len(own) - 1), own[1:]]
    torch.testing.assert_close(torch.tensor(scores), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(
    "settings",
    [{"kernels": "reference"}, {"max_cpu_loras": 3, "max_num_batched_tokens": 23}],
    ids=["reference", "chunked and reloaded"],
)
def test_all_features_in_one_batch(saved, group, settings):
    model, oracle, plain, features = saved(group)
    prompts, chosen = whole_batch(group, plain, features, 12)
    outputs = serve(model, **settings).generate(prompts, greedy(4), lora_request=chosen)
    oracle.check(outputs, chosen)


def test_blocks_of_rows_and_tokens_join_up(saved, monkeypatch):
    for name, size in (
        ("layers.overrides._BLOCK_VALUES", 150),
        ("layers.overrides._BLOCK_TOKENS", 4),
    ):
        monkeypatch.setattr(f"vllm_lora.{name}", size)
    monkeypatch.setattr("vllm_lora.lora.packing.derive._BLOCK_VALUES", 500)
    monkeypatch.setattr("vllm_lora.lora.packing.derive._COMPARED_ROWS", 50)
    model, oracle, plain, features = saved("untied")
    prompts, chosen = whole_batch("untied", plain, features, 6)
    oracle.check(serve(model).generate(prompts, greedy(2), lora_request=chosen), chosen)


def random_settings(rng, modules):
    embedding, norm = modules["embedding"], modules["norm"]
    settings = {
        "r": rng.choice([1, 3, 8]),
        "use_rslora": rng.random() < 0.3,
        "bias": rng.choice(["none", "all", "lora_only"]),
        "init_lora_weights": rng.choice([True, True, "pissa", "olora"]),
        "ensure_weight_tying": rng.random() < 0.3,
        "target_modules": rng.sample(modules["linears"], 2),
        "modules_to_save": rng.sample([*modules["linears"], norm], rng.randrange(2)),
        **rng.choice([{}, {"use_dora": True}, {"lora_bias": True}]),
        **rng.choice([{}, {}, {"vocab_size": MORE}, {"vocab_size": FEWER}]),
    }
    for side in embedding, HEAD:
        use = rng.choice(["target_modules", "modules_to_save", "trainable_token_indices", None])
        if use == "trainable_token_indices":
            settings.setdefault(use, {})[side] = rng.choice([TOKENS, [7]])
        elif use:
            settings[use].append(side)
    return settings


def check_random_combination(seed, folder):
    """Returns False if PEFT itself cannot run what it saved, or fills gaps in it at random."""
    rng = random.Random(seed)
    family = rng.choice(list(FAMILIES))
    model = save_family(family, folder / "model", tie_word_embeddings=rng.random() < 0.5)
    oracle = Oracle(model)
    names = {
        name.rpartition(".")[2]: type(m).__name__ for name, m in oracle.model().named_modules()
    }
    modules = {
        "linears": [n for n, kind in names.items() if kind in ("Linear", "Conv1D") and n != HEAD],
        "embedding": "wte" if family == "gpt2" else EMBED,
        "norm": rng.choice([name for name, kind in names.items() if "Norm" in kind]),
    }
    settings = random_settings(rng, modules)
    prompts = [prompt_for(settings, 8)] * 2 + [prompt_for({}, 4)]
    try:
        adapter = save_adapter(model, folder / "adapter", seed, **settings)
        chosen = [adapter, scaled(adapter, 1.3), None]
        first, second = (peft.logits(prompts[0], adapter) for peft in (oracle, Oracle(model)))
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):
        return False
    if not torch.equal(first, second):
        with pytest.raises(ValueError, match="holds no rows for the new tokens"):
            serve(model).add_lora(adapter)
        return False
    oracle.check(serve(model).generate(prompts, greedy(3), lora_request=chosen), chosen)
    return True


@pytest.mark.slow
def test_random_combinations(tmp_path):
    assert sum(check_random_combination(seed, tmp_path / str(seed)) for seed in range(20)) >= 10


@pytest.mark.parametrize("group", ["untied", "tied", "phi", "gpt2"])
def test_a_raw_state_dict_is_the_saved_adapter(saved, group, tmp_path):
    """It has the adapter's name in its keys, and every weight of the base model too."""
    model, oracle, _, features = saved(group)
    llm, chosen = serve(model), []
    for seed, (name, settings) in enumerate(GROUPS[group].items(), 1):
        chosen.append(copy_adapter(features[name], tmp_path / name))
        (tmp_path / name / WEIGHTS).unlink()
        state = train(model, seed, **settings).state_dict()
        torch.save(state, tmp_path / name / "adapter_model.bin")
    prompts = [prompt_for(settings, 5) for settings in GROUPS[group].values()]
    oracle.check(llm.generate(prompts, greedy(2), lora_request=chosen), list(features.values()))


@pytest.mark.parametrize(
    "variant", ["velora_config", "monteclora_config", "nora", "eva", "mica", "orthogonal"]
)
def test_variants_that_are_plain_lora_at_inference(llm, model, oracle, tmp_path, variant):
    settings = {variant: {}} if "config" in variant else {"init_lora_weights": variant}
    try:
        peft_model = train(model, **settings)
    except (TypeError, ValueError):
        pytest.skip("this PEFT lacks the variant")
    for name, parameter in peft_model.named_parameters():
        if "lora_A" in name:  # MiCA trains this factor alone.
            parameter.data += torch.randn_like(parameter) * 0.1
    peft_model.save_pretrained(tmp_path)
    adapter = LoRARequest(variant, 1, tmp_path)
    oracle.check(llm.generate("hello", greedy(4), lora_request=adapter), [adapter])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_features_saved_in_16_bits(llm, model, oracle, tmp_path, dtype):
    settings = on(EMBED, use_dora=True, modules_to_save=[HEAD, "norm", "up_proj"])
    adapter = save_adapter(model, tmp_path, dtype=dtype, **settings)
    oracle.check(llm.generate(prompt_for({}, 9), greedy(4), lora_request=adapter), [adapter])


def test_scales_share_memory_and_a_batch_but_no_cached_blocks(llm, oracle, adapters, steps):
    chosen = [scaled(adapters[0], scale) for scale in (1, 0.5, -1, 0.5, 0)]
    outputs = llm.generate(random_prompts([40]) * 5, greedy(), lora_request=chosen)
    oracle.check(outputs, [*chosen[:-1], None])
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 32, 0]
    assert len(steps[0]) == 5 and llm.llm_engine.stats().num_cached_adapters == 1


@pytest.mark.parametrize("scale", [float("nan"), float("inf"), "0.5", None, True])
def test_a_scale_must_be_a_number(llm, adapters, scale):
    with pytest.raises(ValueError, match="lora_scale must be"):
        scaled(adapters[0], scale)
    changed = scaled(adapters[0], 1)
    changed.lora_scale = scale
    with pytest.raises(ValueError, match="lora_scale must be"):
        llm.generate("a", lora_request=changed)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_scale_that_overflows_fails_only_its_request(saved):
    model, oracle, plain, features = saved("untied")
    names = "head alone", "lora_bias", "embedding and head", "pissa with dora"
    chosen = [plain, None, *(scaled(features[name], 2e38) for name in names)]
    with pytest.raises(GenerationError, match="4 of 6 prompts failed") as caught:
        serve(model).generate(["hello"] * 6, greedy(3), lora_request=chosen)
    oracle.check(caught.value.outputs[:2], chosen[:2])


def test_only_what_differs_from_the_base_is_kept(saved):
    model, _, plain, features = saved("tied")
    llm, table_bytes = serve(model), VOCAB_SIZE * 72 * 4
    assert weights_of(llm, plain).overrides is None
    assert (Path(features["embedding"].path) / WEIGHTS).stat().st_size > table_bytes
    for name in "embedding", "more tokens":
        assert weights_of(llm, features[name]).data.nbytes < table_bytes / 4
    assert table_bytes < weights_of(llm, features["saved, tied"]).data.nbytes < table_bytes * 1.2


def test_a_draw_does_not_depend_on_a_neighbours_vocabulary(saved):
    model, _, plain, features = saved("untied")
    llm, params = (
        serve(model),
        SamplingParams(seed=3, temperature=50, max_tokens=200, ignore_eos=True),
    )
    chosen = [None, features["more tokens, saved"], plain, features["fewer tokens"]]
    together = tokens_of(llm.generate([[5]] * 4, params, lora_request=chosen))
    assert together == [tokens_of(llm.generate([5], params, lora_request=a))[0] for a in chosen]
    highest = [max(tokens) for tokens in together]
    assert max(highest[0], highest[2]) < VOCAB_SIZE <= highest[1] and highest[3] < FEWER


def test_token_ids_are_checked_against_the_adapters_vocabulary(saved):
    model, _, plain, features = saved("untied")
    llm, more = serve(model), features["more tokens, saved"]
    only_added = greedy(2, allowed_token_ids=[MORE - 1])
    assert tokens_of(llm.generate([5], only_added, lora_request=more)) == [[MORE - 1] * 2]
    for adapter, size in (plain, VOCAB_SIZE), (more, MORE), (features["fewer tokens"], FEWER):
        with pytest.raises(ValueError, match=f"ids 0 to {size - 1}"):
            llm.generate([size], lora_request=adapter)


def test_trained_rows_can_supply_all_the_new_tokens(saved, tmp_path):
    model, oracle, *_ = saved("tied")
    settings = on(vocab_size=MORE, trainable_token_indices=list(range(VOCAB_SIZE, MORE)))
    whole = save_adapter(model, tmp_path / "whole", **settings)
    train(model, **settings).save_pretrained(tmp_path / "small", save_embedding_layers=False)
    small = LoRARequest("small", 1, tmp_path / "small")
    oracle.check(
        serve(model).generate(prompt_for(settings, 4), greedy(4), lora_request=small), [whole]
    )


def rewrite(adapter, folder, change):
    copied = copy_adapter(adapter, folder)
    save_file(change(load_file(Path(adapter.path) / WEIGHTS)), folder / WEIGHTS)
    return copied


def test_tied_sides_that_disagree_are_refused(saved, tmp_path):
    model, _, _, features = saved("tied")
    llm = serve(model)
    for name, ending in (
        ("saved, tied", "weight"),
        ("both, tied", "lora_A.weight"),
        ("embedding", "weight"),
        ("more tokens", "token_adapter.trainable_tokens_delta"),
    ):
        key = f"base_model.model.lm_head.{ending}"

        def spoil(tensors, key=key):
            return tensors | {key: tensors.get(key, torch.zeros(VOCAB_SIZE, 72)) + 1}

        with pytest.raises(ValueError, match=r"are tied, but their saved .* differ"):
            llm.add_lora(rewrite(features[name], tmp_path / name, spoil))


def test_trained_tokens_keep_the_heads_bias(saved, tmp_path):
    model, oracle, *_ = saved("phi")
    adapter = save_adapter(model, tmp_path, **on(trainable_token_indices={HEAD: TOKENS}))
    oracle.check(serve(model).generate("hello", greedy(4), lora_request=adapter), [adapter])


def test_modules_that_older_peft_saved_for_a_bare_suffix(llm, model, oracle, tmp_path):
    settings = on(modules_to_save=["norm", "input_layernorm", "post_attention_layernorm"])
    adapter = save_adapter(model, tmp_path / "new", **settings)
    saved_as = rewrite(adapter, tmp_path / "saved", lambda tensors: tensors)
    raw = rewrite(adapter, tmp_path / "raw", lambda _: train(model, **settings).state_dict())
    for older in saved_as, raw:
        edit_json(Path(older.path) / "adapter_config.json", modules_to_save=["norm"])
        oracle.check(llm.generate("hello", greedy(4), lora_request=older), [adapter])


def test_a_zero_dora_norm_is_refused(saved, tmp_path):
    model, _, _, features = saved("untied")

    def zeroed(tensors):
        return {k: v * (HEAD not in k or "magnitude" in k) for k, v in tensors.items()}

    with pytest.raises(ValueError, match="norm of a row of lm_head is zero"):
        serve(model).add_lora(rewrite(features["dora on embedding and head"], tmp_path, zeroed))


def test_pissa_on_a_head(saved, tmp_path):
    for group in "untied", "tied":
        model, oracle, *_ = saved(group)
        peft_model = train(model, **on(HEAD, init_lora_weights="pissa"))
        peft_model.save_pretrained(tmp_path / group, save_embedding_layers=False)
        adapter = LoRARequest(group, 1, tmp_path / group)
        chosen = [adapter, scaled(adapter, 0.5)]
        if group == "untied":
            oracle.check(serve(model).generate(["a"] * 2, greedy(4), lora_request=chosen), chosen)
    with pytest.raises(ValueError, match=r"tied head is not supported.*weight_conversion"):
        serve(model).add_lora(adapter)


@pytest.mark.parametrize("name", ["pissa", "olora"])
def test_a_scale_of_zero_gives_the_base_model(saved, name):
    model, oracle, _, features = saved("untied")
    prompts, chosen = random_prompts([9, 9]), [scaled(features[name], 0), features[name]]
    outputs = serve(model).generate(prompts, greedy(), lora_request=chosen)
    oracle.check(outputs, [None, features[name]])


def test_a_scaled_pissa_adapter_is_its_conversion_with_alpha_scaled(model, oracle, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights="pissa")
    peft_model = get_peft_model(base, config)
    config.init_lora_weights = True
    peft_model.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = "pissa"
    for name, parameter in peft_model.named_parameters():
        if "lora_B" in name:
            parameter.data += torch.randn_like(parameter) * 0.1
    peft_model.save_pretrained(tmp_path / "pissa")
    peft_model.save_pretrained(
        tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial")
    )
    pissa, plain = (LoRARequest(n, 1, tmp_path / n, lora_scale=0.4) for n in ("pissa", "plain"))
    oracle.check(serve(model).generate("the fox", greedy(), lora_request=pissa), [plain])


def without(*modules):
    return lambda tensors: {k: v for k, v in tensors.items() if not any(m in k for m in modules)}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"lora_bias": True},
        *({"init_lora_weights": init} for init in ("gaussian", "orthogonal", "pissa", "olora")),
    ],
    ids=str,
)
def test_a_target_with_no_tensors_is_left_as_peft_leaves_it(
    model, oracle, tmp_path, settings, caplog
):
    whole, llm = save_adapter(model, tmp_path / "whole", **settings), serve(model)
    for name in "first", "of the same layout":
        caplog.clear()
        adapter = copy_adapter(whole, tmp_path / name)
        tensors = without("k_proj", "1.mlp")(load_file(tmp_path / name / WEIGHTS))
        save_file(tensors, tmp_path / name / WEIGHTS)
        oracle.check(llm.generate("the fox", greedy(), lora_request=adapter), [adapter])
        assert caplog.text.count("names 5 modules that have no tensors") == 1


def test_a_target_needs_its_tensors_where_pefts_own_would_change_it(model, tmp_path):
    for module, settings in (
        ("k_proj", on("k_proj", init_lora_weights=False)),  # PEFT would draw them at random.
        ("v_proj", on("v_proj", init_lora_weights=None)),
        ("lm_head.lora", on(HEAD, use_dora=True)),
        ("k_proj.lora_A", on("k_proj")),
        ("k_proj.lora_B", on("k_proj")),
    ):
        adapter = save_adapter(model, tmp_path / module, **settings)
        path = tmp_path / module / WEIGHTS
        save_file({k: v.clone() for k, v in without(module)(load_file(path)).items()}, path)
        with pytest.raises(ValueError, match=f"{module}.* it is missing"):
            serve(model).add_lora(adapter)


def test_recomputed_ranks_count_twice(saved):
    model, _, _, features = saved("untied")
    with pytest.raises(ValueError, match=r"rank 8 \(twice r, for olora\), above max_lora_rank=4"):
        serve(model, max_lora_rank=4).add_lora(features["olora"])


def test_biases_lost_on_saving_are_served_with_a_warning(saved, tmp_path, caplog):
    model, oracle, _, features = saved("phi")

    def without_biases(tensors):
        return {k: v for k, v in tensors.items() if not k.endswith("base_layer.bias")}

    adapter = rewrite(features["lora biases"], tmp_path, without_biases)
    oracle.check(serve(model).generate("hello", greedy(4), lora_request=adapter), [adapter])
    assert "biases that were not saved" in caplog.text


def test_base_weights_must_be_those_being_served(saved, tmp_path, monkeypatch):
    model, _, _, features = saved("untied")
    with pytest.raises(ValueError, match="load_format='dummy'"):
        serve(model, load_format="dummy").add_lora(features["dora"])
    shutil.copytree(model, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    llm = serve("model")
    monkeypatch.chdir(model)
    assert llm.add_lora(features["olora"])
    save_family("llama", tmp_path / "model", initializer_range=0.3)
    with pytest.raises(ValueError, match="has changed since the engine started"):
        llm.add_lora(features["dora"])


@pytest.mark.parametrize(
    "blocks", [("transformer.h.0", "transformer.h.1"), ("layers.1", "layers.2")]
)
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_from_phis_older_release(saved, tmp_path, settings, blocks):
    """The reference is today's model with its three projections joined into one Wqkv."""
    model, *_ = saved("phi")

    class Columns(torch.nn.Module):
        def __init__(self, fused, index):
            super().__init__()
            self.forward = lambda x: fused()(x).chunk(3, dim=-1)[index]

    def fused_model():
        base = Oracle(model).model()
        for layer in base.model.layers:
            attention, names = layer.self_attn, ("q_proj", "k_proj", "v_proj")
            attention.Wqkv = torch.nn.Linear(160, 480)
            for role in "weight", "bias":
                pieces = [getattr(getattr(attention, name), role) for name in names]
                getattr(attention.Wqkv, role).data = torch.cat(pieces).detach()
            for index, name in enumerate(names):
                setattr(attention, name, Columns(lambda own=attention: own.Wqkv, index))
        return base

    oracle = Oracle(model)
    targets = {"target_modules": ["Wqkv", "dense", "fc1"], "alpha_pattern": {"Wqkv": 5}}
    peft_model = train(fused_model(), bias="lora_only", **targets | settings).eval()
    peft_model.save_pretrained(tmp_path / "new")
    adapter = LoRARequest("old", 1, tmp_path / "new")

    def older(key):
        key = re.sub(r"model\.layers\.(\d)", lambda found: blocks[int(found[1])], key)
        return key.replace("self_attn", "mixer").replace("dense", "out_proj")

    old = rewrite(adapter, tmp_path / "old", lambda t: {older(k): v for k, v in t.items()})
    config = tmp_path / "old/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text())).replace('"dense"', '"out_proj"'))
    oracle._models[old.path, 1.0] = peft_model
    chosen = [old, None]
    oracle.check(serve(model).generate(["hello"] * 2, greedy(5), lora_request=chosen), chosen)
