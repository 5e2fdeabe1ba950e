"""Configs are read as PEFT reads them, and a broken adapter is refused with its cause."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file

from tests.support import (
    byte_level_tokenizer,
    copy_adapter,
    edit_json,
    greedy,
    random_prompts,
    save_adapter,
    save_model,
)
from vllm_lora.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm_lora.lora.peft_format.peft_config import PeftConfig
from vllm_lora.lora.request import LoRARequest

CONFIG, WEIGHTS, BIN = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"

SERVED = {
    "rslora": {"use_rslora": True, "r": 9},
    "patterns": {
        "rank_pattern": {"q_proj": 1, "^model.layers.1.mlp.up_proj": 20, "proj": 7},
        "alpha_pattern": {r"layers\.0\..*": 3.5, "v_proj": 30},
    },
    "rslora patterns": {"use_rslora": True, "rank_pattern": {"down_proj": 12}},
    "regex": {"target_modules": r".*\.1\.(mlp\..*_proj|self_attn\.v_proj)"},
    "one layer": {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": 0},
    "excluded": {"exclude_modules": ["k_proj"]},
    "defaults": {"target_modules": None, "init_lora_weights": "gaussian", "lora_dropout": 0.5},
    "high rank": {"r": 200, "lora_alpha": 100},
}


@pytest.mark.parametrize("name", SERVED)
def test_served(llm, model, oracle, adapters, tmp_path, name):
    chosen = [save_adapter(model, tmp_path, 5, **SERVED[name]), adapters[0], None]
    oracle.check(llm.generate(random_prompts([30, 9, 5]), greedy(), lora_request=chosen), chosen)


def test_targets_and_ranks_resolve_as_in_peft():
    rng = random.Random(0)
    modules = [
        f"model.layers.{i}.{n}" for i in (0, 1, 10) for n in ("self_attn.q_proj", "mlp.up_proj")
    ]
    names = ["q_proj", "proj", "mlp.up_proj", "0.mlp.up_proj", modules[0], "layers.1", "^q_proj"]
    patterns = [
        ".*q_proj",
        r".*\.1\..*",
        "q_proj",
        ".*(1|0).mlp.*",
        "^model.layers.1.*",
        "a|up_proj",
    ]
    for _ in range(500):
        settings = {
            "target_modules": rng.choice([rng.sample(names, 3), rng.choice(patterns)]),
            "exclude_modules": rng.choice([None, rng.sample(names, 1), rng.choice(patterns)]),
            "rank_pattern": {key: rng.randint(1, 99) for key in rng.sample(names + patterns, 3)},
        }
        if isinstance(settings["target_modules"], list) and rng.random() < 0.7:
            settings["layers_to_transform"] = rng.choice([0, [1], [0, 10], []])
            settings["layers_pattern"] = rng.choice([None, "layers", ["h", "layers"], "h"])
        ours = PeftConfig(settings | {"peft_type": "LORA"}, ())
        theirs = LoraConfig(**settings | {"layers_pattern": None})
        # Older PEFT's constructor refuses a pattern beside layers_to_transform=0 or [].
        theirs.layers_pattern = settings.get("layers_pattern")
        for module in modules:
            assert ours.targets(module) == bool(check_target_module_exists(theirs, module))
            key = get_pattern_key(theirs.rank_pattern, module)
            assert ours.rank(module) == theirs.rank_pattern.get(key, theirs.r)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga"),
        ({"target_modules": [], "target_parameters": ["up_proj.weight"]}, "target_parameters"),
        ({"alora_invocation_tokens": [3]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
    ids=str,
)
def test_other_features_are_refused_by_name(llm, model, tmp_path, settings, message):
    if not settings.keys() <= LoraConfig.__dataclass_fields__.keys():
        pytest.skip("this PEFT lacks the feature")
    with pytest.raises(ValueError, match=f"adapter 'a' from .*: .*{message}.* not supported"):
        llm.generate("hello", lora_request=save_adapter(model, tmp_path / "a", **settings))


def tensors(change):
    def apply(folder):
        loaded = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        save_file(change(loaded), folder / WEIGHTS)

    return apply


def config(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def as_bin(change=lambda path: None, **extra):
    def apply(folder):
        torch.save(load_file(folder / WEIGHTS) | extra, folder / BIN)
        (folder / WEIGHTS).unlink()
        change(folder / BIN)

    return apply


def renamed(old, new):
    return tensors(lambda t: {key.replace(old, new): value for key, value in t.items()})


def added(key, *shape):
    return tensors(lambda t: t | {f"base_model.model.{key}": torch.ones(shape)})


def both(*changes):
    return lambda folder: [change(folder) for change in changes]


def as_full_model(folder):
    (folder / WEIGHTS).rename(folder / "model.safetensors")
    (folder / CONFIG).rename(folder / "config.json")


def dangling_link(folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to("../../blobs/0123")


def with_more_tokens(folder):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<{index}>" for index in range(99)])
    tokenizer.save_pretrained(folder)


def new_embeddings(**shapes):
    rows = {side: torch.ones(shape) for side, shape in shapes.items()}
    return lambda folder: save_file(rows, folder / "new_embeddings.safetensors")


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
Q = "model.layers.0.self_attn.q_proj"
BROKEN = {
    "adapter_config.json was not found": lambda f: (f / CONFIG).unlink(),
    "adapter_model.safetensors was not found": lambda f: (f / WEIGHTS).unlink(),
    "was not found.*full or merged model": as_full_model,
    "link whose target was not found": dangling_link,
    "adapter_model.bin .*not a weights file": lambda f: (f / WEIGHTS).rename(f / BIN),
    r"bin \(0 bytes\)": as_bin(lambda path: path.write_bytes(b"")),
    r"bin \(9000 bytes\) is truncated": as_bin(lambda path: os.truncate(path, 9000)),
    "bin is a Git LFS pointer": as_bin(lambda path: path.write_text(LFS_POINTER)),
    "'step' in adapter_model.bin is not a plain tensor": as_bin(step=3),
    "'sparse' in adapter_model.bin is not": as_bin(sparse=torch.eye(2).to_sparse()),
    "holds a list": as_bin(lambda path: torch.save([torch.ones(1)], path)),
    "bin holds 4000000.* bytes": as_bin(repeats=torch.ones(1).expand(10**6, 10**7)),
    "adapter_config.json. is larger than the limit": lambda f: os.truncate(f / CONFIG, 2 * 10**7),
    "not valid JSON": lambda f: (f / CONFIG).write_text('{"r": '),
    "JSON object": lambda f: (f / CONFIG).write_text("[]"),
    r"\(0 bytes\)": lambda f: (f / WEIGHTS).write_bytes(b""),
    "truncated": lambda f: os.truncate(f / WEIGHTS, 9000),
    "git lfs pull": lambda f: (f / WEIGHTS).write_text(LFS_POINTER),
    r"new_embeddings.safetensors \(0 bytes": lambda f: (f / "new_embeddings.safetensors").touch(),
    "IA3": config(peft_type="IA3"),
    "SEQ_CLS": config(task_type="SEQ_CLS"),
    "use_next_thing": config(use_next_thing=True),
    "r must be": config(r=0),
    "lora_alpha must be": config(lora_alpha="8"),
    "use_rslora must be": config(use_rslora="false"),
    "has rank 3": config(r=4),
    "does not target": config(target_modules=["q_proj"]),
    "regular expression": config(target_modules="(unclosed"),
    "no tensors": tensors(lambda t: {}),
    "is missing": tensors(lambda t: {k: v for k, v in t.items() if k != KEY}),
    "NaN": tensors(lambda t: t | {KEY: t[KEY] * torch.nan}),
    "ZeRO-3": tensors(lambda t: t | {KEY: torch.empty(0)}),
    "floating-point": tensors(lambda t: t | {KEY: t[KEY].int()}),
    "no module 'model.layers.9.self_attn.q_proj'": tensors(
        lambda t: t | {KEY.replace(".0.", ".9."): t[KEY].clone()}
    ),
    "'stray' is not supported": tensors(lambda t: t | {"stray": torch.ones(1)}),
    "lora_A.weight', but it is missing": tensors(
        lambda t: {k: v for k, v in t.items() if k != KEY.replace("_B", "_A")}
    ),
    "infinity": tensors(lambda t: t | {KEY: t[KEY].double() * 1e300}),
    "not in PEFT's format": renamed("lora_A", "lora_down"),
    r"several adapters, \['default', 'other'\]": both(
        renamed("lora_A", "lora_A.default"), renamed("lora_B", "lora_B.other")
    ),
    "name the same thing, and differ": tensors(lambda t: t | {f"_orig_mod.{KEY}": t[KEY] * 2}),
    "no module 'model.language_model": renamed("model.layers", "model.language_model.layers"),
    "lora_magnitude_vector', but it is missing": config(use_dora=True),
    "lora_B.bias', but it is missing": config(lora_bias=True),
    "use_dora and lora_bias": config(use_dora=True, lora_bias=True),
    "does not target .*lora_magnitude_vector": added(f"{Q}.lora_magnitude_vector", 72),
    "does not target .*modules_to_save": added("model.norm.modules_to_save.weight", 72),
    "model.norm.weight', but it is missing": config(modules_to_save=["norm"]),
    "modules_to_save must be a list": config(modules_to_save="norm"),
    "is a bias, and the model's .*q_proj has none": added(f"{Q}.base_layer.bias", 72),
    r"has shape \(7,\), but the model needs \(72,\)": added("model.norm.weight", 7),
    "trainable_tokens_delta', but it is missing": config(trainable_token_indices=[3]),
    "none repeated": config(trainable_token_indices=[3, 3]),
    "names 'wte', which the model lacks": config(trainable_token_indices={"wte": [3]}),
    "resized vocabulary, of 340 tokens.*no rows.* in lm_head": added(
        "model.embed_tokens.weight", 340, 72
    ),
    "vocabulary of 340 tokens, but others are for 341": both(
        added("model.embed_tokens.weight", 340, 72), added("lm_head.weight", 341, 72)
    ),
    r"must hold input_embeddings and output.*holds {'input_embeddings': \(2, 72": new_embeddings(
        input_embeddings=(2, 72)
    ),
    r"of shape \(new tokens, 72\)": new_embeddings(
        input_embeddings=(2, 70), output_embeddings=(2, 70)
    ),
    "lora_alpha is 0": config(init_lora_weights="pissa", lora_alpha=0),
    "chat_template.jinja is empty": lambda f: (f / "chat_template.jinja").touch(),
    "tokenizer_config.json.* cannot be read": both(
        lambda f: byte_level_tokenizer().save_pretrained(f),
        lambda f: edit_json(f / "tokenizer_config.json", model_max_length="n/a"),
    ),
    "rows for 333": with_more_tokens,
    "'<sql>' cannot be id 310": lambda f: (f / "added_tokens.json").write_text('{"<sql>": 310}'),
    r"\(tokenizer.json\) cannot be read": lambda f: (f / "tokenizer.json").write_text("{"),
    "tokenizer.json is a Git LFS": lambda f: (f / "tokenizer.json").write_text(LFS_POINTER),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_adapter_names_its_fault(llm, oracle, adapters, tmp_path, message):
    broken = copy_adapter(adapters[0], tmp_path / "a")
    BROKEN[message](tmp_path / "a")
    with pytest.raises(ValueError, match=f"Cannot load adapter 'rank3' .*{message}") as caught:
        llm.generate("hello", lora_request=broken)
    assert isinstance(caught.value, LoRAAdapterNotFoundError) == ("not found" in message)
    oracle.check(llm.generate("hello", greedy(), lora_request=adapters[0]), adapters[:1])


def test_pickled_code_is_not_run(llm, adapters, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    broken = copy_adapter(adapters[0], tmp_path / "a")
    as_bin(payload=Payload())(tmp_path / "a")
    with pytest.raises(ValueError, match=r"more than tensors.*as safetensors"):
        llm.generate("hello", lora_request=broken)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_file_never_raises_anything_else(llm, adapters, tmp_path):
    rng, refused = random.Random(0), 0
    for name in WEIGHTS, BIN, CONFIG:
        adapter = copy_adapter(adapters[1], tmp_path / name)
        if name == BIN:
            as_bin()(tmp_path / name)
        original = (tmp_path / name / name).read_bytes()
        for _ in range(60):
            damaged = bytearray(original)
            damaged[rng.randrange(min(len(damaged), 1200))] = rng.choice(b'0189-."[{ex\x80\xff')
            (tmp_path / name / name).write_bytes(damaged)
            try:
                llm.add_lora(adapter)
            except VLLMValidationError:
                refused += 1
    assert refused > 90


def test_an_adapter_for_another_base_model(llm, tmp_path):
    adapter = save_adapter(save_model(tmp_path / "wider", hidden_size=96), tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"\(3?4, 96\).*\(4, 72\).*another base model.*wider"):
        llm.generate("hello", lora_request=adapter)


def test_limits_bind_only_when_set(make_llm, adapters):
    with pytest.raises(ValueError, match="rank 40, above max_lora_rank=16"):
        make_llm(max_lora_rank=16).generate(["a"] * 3, lora_request=adapters)
    with pytest.raises(ValueError, match="max_cpu_lora_bytes"):
        make_llm(max_cpu_lora_bytes=1000).generate("a", lora_request=adapters[0])


def test_an_oversized_file_is_refused_unread(make_llm, adapters, tmp_path, monkeypatch):
    llm, adapter = make_llm(max_cpu_lora_bytes=10**5), copy_adapter(adapters[0], tmp_path)
    os.truncate(tmp_path / WEIGHTS, 10**7)
    monkeypatch.setattr("safetensors.torch.load", None)
    with pytest.raises(ValueError, match=r"holds 10000000 bytes.*max_cpu_lora_bytes"):
        llm.generate("a", lora_request=adapter)


def test_values_that_overflow_the_serving_type(make_llm, adapters, tmp_path):
    adapter = copy_adapter(adapters[0], tmp_path)
    tensors(lambda t: t | {KEY: t[KEY] * 1e7})(tmp_path)
    with pytest.raises(ValueError, match=r"lora_B.weight' holds NaN or infinity as torch.float16"):
        make_llm(lora_dtype="float16").generate("a", lora_request=adapter)


def test_a_folder_as_trainers_and_editors_leave_it(
    llm, model, oracle, adapters, tmp_path, monkeypatch
):
    folder = Path(copy_adapter(adapters[0], tmp_path / "café run").path)
    for path in [*Path(model).glob("tokenizer*"), *Path(model).glob("*.jinja")]:
        shutil.copy(path, folder)
    (folder / "optimizer.pt").write_text("not weights")
    config(use_next_thing=False, target_modules="all-linear")(folder)
    (folder / CONFIG).write_text((folder / CONFIG).read_text() + "\n", "utf-8-sig", newline="\r\n")
    tensors(lambda t: t | {KEY: t[KEY].double()})(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    outputs = llm.generate("hello", greedy(), lora_request=LoRARequest("a", 1, "~/café run/"))
    oracle.check(outputs, adapters[:1])


def test_an_untrained_adapter_is_served_with_a_warning(llm, oracle, adapters, tmp_path, caplog):
    untrained = copy_adapter(adapters[0], tmp_path)
    tensors(lambda t: {k: v * ("lora_A" in k) for k, v in t.items()})(tmp_path)
    oracle.check(llm.generate("hello", greedy(), lora_request=untrained), [None])
    assert "changes nothing" in caplog.text
