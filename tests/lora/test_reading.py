"""Plain LoRA is served as PEFT reads it; everything else is refused with its cause."""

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
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.peft_config import PeftConfig
from vllm_lora.lora.request import LoRARequest

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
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


def another_tokenizer(change):
    def apply(folder):
        tokenizer = byte_level_tokenizer()
        change(tokenizer)
        tokenizer.save_pretrained(folder)

    return apply


BROKEN = {
    "adapter_config.json was not found": lambda f: (f / CONFIG).unlink(),
    "adapter_model.safetensors was not found": lambda f: (f / WEIGHTS).unlink(),
    "adapter_model.bin": lambda f: (f / WEIGHTS).rename(f / "adapter_model.bin"),
    "not valid JSON": lambda f: (f / CONFIG).write_text('{"r": '),
    "JSON object": lambda f: (f / CONFIG).write_text("[]"),
    r"\(0 bytes\)": lambda f: (f / WEIGHTS).write_bytes(b""),
    "truncated": lambda f: os.truncate(f / WEIGHTS, 9000),
    "git lfs pull": lambda f: (f / WEIGHTS).write_text("version https://git-lfs\noid sha256:0\n"),
    "new_embeddings": lambda f: (f / "new_embeddings.safetensors").touch(),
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
    "no linear module": tensors(lambda t: t | {KEY.replace(".0.", ".9."): t[KEY].clone()}),
    "'stray' is not supported": tensors(lambda t: t | {"stray": torch.ones(1)}),
    "another vocabulary": another_tokenizer(lambda t: t.add_tokens(["<sql>"])),
    "has another vocabulary": lambda f: (f / "tokenizer_config.json").write_text(
        '{"added_tokens_decoder": {"310": {"content": "<sql>"}}}'
    ),
    "another end token": another_tokenizer(lambda t: setattr(t, "eos_token", "<s>")),
    "another chat template": lambda f: (f / "chat_template.jinja").write_text("{{ messages }}"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_adapter_names_its_fault(llm, oracle, adapters, tmp_path, message):
    broken = copy_adapter(adapters[0], tmp_path / "a")
    BROKEN[message](tmp_path / "a")
    with pytest.raises(ValueError, match=f"Cannot load adapter 'rank3' .*{message}") as caught:
        llm.generate("hello", lora_request=broken)
    assert isinstance(caught.value, LoRAAdapterNotFoundError) == ("not found" in message)
    oracle.check(llm.generate("hello", greedy(), lora_request=adapters[0]), adapters[:1])


def test_an_adapter_for_another_base_model(llm, tmp_path):
    adapter = save_adapter(save_model(tmp_path / "wider", hidden_size=96), tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"\(3?4, 96\).*\(4, 72\).*another base model.*wider"):
        llm.generate("hello", lora_request=adapter)


def test_limits_bind_only_when_set(make_llm, adapters):
    with pytest.raises(ValueError, match="rank 40, above max_lora_rank=16"):
        make_llm(max_lora_rank=16).generate(["a"] * 3, lora_request=adapters)
    with pytest.raises(ValueError, match="max_cpu_lora_bytes"):
        make_llm(max_cpu_lora_bytes=1000).generate("a", lora_request=adapters[0])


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
