"""Adapters that NxDI would misread are converted, given tables of their own, or refused."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support import (
    VOCAB_SIZE,
    Oracle,
    copy_adapter,
    edit_json,
    greedy,
    random_prompts,
    save_adapter,
    save_model,
)
from tests.support.families import rewrite_weights
from tests.support.features import EMBED, GROUPS, HEAD, on, prompt_for, save_group
from tests_neuron.support import by_name, check_traffic, start
from vllm_lora import SamplingParams
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.request import LoRARequest

PLAIN_ONCE_CONVERTED = {
    "rank 1": {"r": 1},
    "patterns": {"rank_pattern": {"v_proj": 19, "up_proj": 1}, "alpha_pattern": {"o_proj": 30}},
    "rslora": {"use_rslora": True, "r": 9},
    "regex": {"target_modules": r".*\.1\..*(q|down)_proj"},
    "one layer": on("v_proj", layers_to_transform=[0]),
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "saved linear": on(modules_to_save=["k_proj"]),
    "saved rows": on(trainable_token_indices={"up_proj": [3, 0]}),
}


def why_refused(settings):
    if settings.get("use_dora"):
        return "DoRA"
    if settings.get("lora_bias"):
        return "lora_bias"
    if any(name.endswith("norm") for name in settings.get("modules_to_save", [])):
        return "a saved norm"
    return None


def serve_together(model, adapters, settings):
    rows = [*zip(adapters, settings, strict=True), (None, {})]
    prompts = [prompt_for(own, 7, seed) for seed, (_, own) in enumerate(rows)]
    chosen, llm = [*adapters, None], start(model, adapters, tensor_parallel_size=2)
    Oracle(model).check(llm.generate(prompts, greedy(5), lora_request=by_name(chosen)), chosen)
    return llm


def test_conversions_to_plain_lora_need_no_table(built, model, tmp_path):
    adapters = [
        save_adapter(model, tmp_path / name, seed, **settings)
        for seed, (name, settings) in enumerate(PLAIN_ONCE_CONVERTED.items())
    ]
    llm = serve_together(model, adapters, PLAIN_ONCE_CONVERTED.values())
    assert len(llm.list_loras()) == len(adapters)
    assert built[0].config.vocab_size == VOCAB_SIZE
    assert built[0].neuron_config.on_device_sampling_config is not None
    for folder in built[0].neuron_config.lora_config.lora_ckpt_paths.values():
        assert sorted(os.listdir(folder)) == ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("group", ["untied", "tied"])
def test_each_feature_equals_peft_or_is_refused_by_name(built, tmp_path, group):
    model, plain, features = save_group(group, tmp_path)
    served = {name: own for name, own in GROUPS[group].items() if not why_refused(own)}
    for name in features.keys() - served.keys():
        cause = why_refused(GROUPS[group][name])
        with pytest.raises(ValueError, match=f"{name}.*cannot apply {cause}"):
            start(model, [plain, features[name]])
    assert not built
    serve_together(model, [plain, *map(features.get, served)], [{}, *served.values()])


def test_a_trained_bias_is_refused(nxdi, tmp_path):
    model = save_model(tmp_path / "model", attention_bias=True)
    with pytest.raises(ValueError, match=r"cannot apply a trained bias.*q_proj"):
        start(model, [save_adapter(model, tmp_path / "adapter", **on(bias="all"))])


def test_a_saved_final_norm_is_merged_into_the_head(nxdi, tmp_path):
    model, settings = save_model(tmp_path / "model"), on(modules_to_save=["model.norm"])
    adapter = save_adapter(model, tmp_path / "adapter", **settings)
    serve_together(model, [adapter], [settings])
    rewrite_weights(model, lambda w: w | {"model.norm.weight": torch.arange(72.0)})
    with pytest.raises(ValueError, match="where the model's has zeros"):
        start(model, [adapter])


def test_a_conversion_to_a_high_rank_must_be_asked_for(nxdi, tmp_path):
    model = save_model(tmp_path / "model", intermediate_size=300)
    adapter = save_adapter(model, tmp_path / "adapter", **on(modules_to_save=["up_proj"]))
    with pytest.raises(ValueError, match=r"rank 300 on Neuron, above 256\. Raise max_lora_rank"):
        start(model, [adapter])
    check_traffic(start(model, [adapter], max_lora_rank=300), Oracle(model), [adapter])


def save_like_the_sql_adapter(model, folder):
    """As PEFT needs it, and as that adapter is published: LoRA on the projections, the embedding
    and the head, four added tokens in new_embeddings, a tokenizer, and a trainer's leftovers."""
    targets = on("v_proj", "down_proj", EMBED, HEAD)
    for_peft = save_adapter(model, folder / "peft", vocab_size=VOCAB_SIZE + 4, r=8, **targets)
    published = copy_adapter(for_peft, folder / "published")
    path = folder / "published/adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    added = {
        side: tensors.pop(f"base_model.model.{name}.base_layer.weight")[VOCAB_SIZE:].clone()
        for side, name in {"input_embeddings": f"model.{EMBED}", "output_embeddings": HEAD}.items()
    }
    save_file(tensors, path)
    save_file(added, folder / "published/new_embeddings.safetensors")
    torch.save({"learning_rate": 1e-4}, folder / "published/training_args.bin")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([f"<filler{n}>" for n in range(VOCAB_SIZE - len(tokenizer))])
    tokenizer.add_tokens(["[user]", "[/user]", "[assistant]", "[/assistant]"])
    tokenizer.save_pretrained(published.path)
    return for_peft, published


@pytest.mark.parametrize("max_shard_size", ["1GB", "150KB"])
def test_an_adapter_with_embedding_head_and_added_tokens(built, tmp_path, caplog, max_shard_size):
    model = save_model(tmp_path / "model", max_shard_size=max_shard_size)
    files = {path: path.read_bytes() for path in Path(model).iterdir()}
    for_peft, sql = save_like_the_sql_adapter(model, tmp_path)
    plain, oracle = save_adapter(model, tmp_path / "plain", 3), Oracle(model)
    llm = start(model, [plain, sql, LoRARequest("twin", 9, sql.path)], tensor_parallel_size=2)

    # One table for both names, and none for the plain adapter.
    assert built[0].config.vocab_size == 2 * VOCAB_SIZE + 4
    [record] = [r for r in caplog.records if "merged copy" in r.message]
    assert f"{2 * (VOCAB_SIZE + 4) * 72 * 4 / 2**20:.1f} MiB" in record.message
    assert files == {path: path.read_bytes() for path in Path(model).iterdir()}

    check_traffic(llm, oracle, [plain, for_peft], scored=True)
    [named], last = by_name([sql]), VOCAB_SIZE + 3
    [output] = llm.generate("[user] the fox [/user] [assistant]", greedy(), lora_request=named)
    assert output.prompt_token_ids[-1] == last - 1
    oracle.check([output], [for_peft])
    ending = SamplingParams(logit_bias={last: 100}, stop=["[/assistant]"])
    assert llm.generate("a", ending, lora_request=named)[0].outputs[0].token_ids == [last]
    for other in by_name([plain, None]):
        with pytest.raises(ValueError, match="out of range"):
            llm.generate([[last]], greedy(), lora_request=other)


def test_tables_alone_need_no_lora_in_the_graph(built, model, oracle, tmp_path):
    adapter = save_adapter(model, tmp_path / "head", target_modules=[HEAD])
    check_traffic(start(model, [adapter]), oracle, [adapter], scored=True)
    assert built[0].neuron_config.lora_config is None


def test_an_alpha_of_zero_is_not_read_as_a_scale_of_one(nxdi, model, adapters, oracle, tmp_path):
    silent = copy_adapter(adapters[0], tmp_path / "silent")
    edit_json(tmp_path / "silent/adapter_config.json", lora_alpha=0)
    llm = start(model, [silent])
    oracle.check(llm.generate("the fox", greedy(), lora_request=by_name([silent])), [None])


def test_a_trainers_folder_which_may_then_go(nxdi, model, adapters, oracle, tmp_path):
    folder = tmp_path / "run:1/checkpoint-5"
    shutil.copytree(adapters[0].path, folder)
    weights = load_file(folder / "adapter_model.safetensors")
    torch.save({f"_orig_mod.{k}": v for k, v in weights.items()}, folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"state": {}}, folder / "optimizer.pt")
    llm = start(model, [LoRARequest(adapters[0].name, 1, folder.parent)])
    shutil.rmtree(folder)
    check_traffic(llm, oracle, adapters[:1])


def test_a_name_is_never_a_path(nxdi, model, adapters, oracle):
    odd = LoRARequest("../a:b/ü\n", 1, adapters[0].path)
    outputs = start(model, [odd]).generate(random_prompts([5]), greedy(), lora_request=odd)
    oracle.check(outputs, [odd])


def test_bad_adapters_are_found_before_the_compile(built, model, adapters, tmp_path):
    with pytest.raises(LoRAAdapterNotFoundError, match="'gone'"):
        start(model, [*adapters, LoRARequest("gone", 1, tmp_path / "gone")])
    with pytest.raises(ValueError, match=r"'rank40'.*max_lora_rank=16"):
        start(model, adapters, max_lora_rank=16)
    other = save_adapter(save_model(tmp_path / "wide", hidden_size=96), tmp_path / "other")
    with pytest.raises(ValueError, match=r"'other'.*shape"):
        start(model, [other])
    huge = copy_adapter(adapters[0], tmp_path / "huge")
    edit_json(tmp_path / "huge/adapter_config.json", lora_alpha=1e7)
    with pytest.raises(ValueError, match=r"overflows torch\.float16"):
        start(model, [huge], dtype="float16")
    assert not built
