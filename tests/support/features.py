"""Adapters for each feature beyond plain LoRA, as PEFT saves them. Both platforms run these."""

import peft
import pytest
from packaging.version import Version

from tests.support import VOCAB_SIZE, random_prompts, save_adapter, scaled
from tests.support.families import save_family

EMBED, HEAD = "embed_tokens", "lm_head"
MORE, FEWER = VOCAB_SIZE + 5, VOCAB_SIZE - 20
TOKENS = [7, 2, 250]  # Out of order, and in every prompt.


def on(*targets, **settings):
    return {"target_modules": ["q_proj", *targets], **settings}


UNTIED = {
    "dora": {"use_dora": True},
    "dora on one of the fused": {"use_dora": True, "target_modules": ["k_proj"], "r": 9},
    "lora_bias": on("up_proj", HEAD, lora_bias=True),
    "embedding and head": on(EMBED, HEAD, alpha_pattern={HEAD: 3}),
    "head alone": {"target_modules": [HEAD]},
    "dora on embedding and head": on(EMBED, HEAD, use_dora=True),
    "saved embedding and head": on(modules_to_save=[EMBED, HEAD]),
    "saved norms": on(modules_to_save=["norm", "input_layernorm"]),
    "saved linears": on(modules_to_save=["k_proj", "1.mlp"]),
    "tokens": on(trainable_token_indices=TOKENS),
    "tokens by module": on(trainable_token_indices={HEAD: [9, 4], EMBED: [7], "up_proj": [3, 0]}),
    "more tokens, saved": on(vocab_size=MORE, modules_to_save=[EMBED, HEAD]),
    "more tokens, lora": on(EMBED, HEAD, vocab_size=MORE, use_dora=True),
    "more tokens, trained": on(vocab_size=MORE, trainable_token_indices=[MORE - 1, 7]),
    "fewer tokens": on(vocab_size=FEWER),
    "pissa": {"init_lora_weights": "pissa", "rank_pattern": {"v_proj": 2}},
    "pissa with dora": {"init_lora_weights": "pissa", "use_dora": True},
    "olora": {"init_lora_weights": "olora", "use_rslora": True},
}
TIED = {
    "embedding": on(EMBED),
    "head": on(HEAD),
    "both, tied": on(EMBED, ensure_weight_tying=True),
    "both, tied, dora": on(HEAD, ensure_weight_tying=True, use_dora=True),
    "saved embedding": on(modules_to_save=[EMBED]),
    "saved head, more tokens": on(modules_to_save=[HEAD], vocab_size=MORE),
    "saved, tied": on(modules_to_save=[HEAD], ensure_weight_tying=True),
    "tokens": on(trainable_token_indices=TOKENS),
    "tokens under head lora": on(HEAD, trainable_token_indices=TOKENS),
    "tokens apart": on(trainable_token_indices={EMBED: TOKENS, HEAD: [4]}),
    "more tokens": on(vocab_size=MORE, trainable_token_indices=[MORE - 2, 2]),
}
# By family: the features that meet what is special in it.
OF_FAMILY = {
    "phi": {
        "all biases": on("fc1", bias="all"),
        "lora biases": on("dense", HEAD, bias="lora_only", lora_bias=True),
        "dora": on("v_proj", "fc2", HEAD, use_dora=True, bias="all"),
        "saved": on(modules_to_save=[HEAD, "final_layernorm", "v_proj"]),
        "more tokens": on(EMBED, HEAD, vocab_size=MORE),
        "fewer tokens": on(vocab_size=FEWER),
    },
    "gpt2": {
        "dora": {"use_dora": True, "bias": "all"},
        "pissa": {"init_lora_weights": "pissa"},
        "positions": {"target_modules": ["wte", "wpe", "c_fc"]},
        "saved": {"target_modules": ["c_attn"], "modules_to_save": ["wpe", "c_proj", "ln_1"]},
    },
    "gemma2": {
        "embedding and head": on(EMBED, HEAD, use_dora=True),
        "saved": on(modules_to_save=[EMBED, "post_attention_layernorm", "norm"]),
        "tokens": on(trainable_token_indices=TOKENS),
    },
    "qwen3": {"saved head norms": on(modules_to_save=["q_norm", "k_norm"])},
    "qwen2": {"biases": on("o_proj", bias="all", use_dora=True)},
    "phi3": {"dora": {"use_dora": True}, "olora": {"init_lora_weights": "olora"}},
}
GROUPS = {"untied": UNTIED, "tied": TIED, **OF_FAMILY}


def save_group(group, root, **overrides):
    """The model, a plain adapter, and each feature's adapter by name."""
    if group == "tied" and Version(peft.__version__) < Version("0.19"):
        pytest.skip("this PEFT cannot tie adapters")
    family = group if group in OF_FAMILY else "llama"
    tying = {"tie_word_embeddings": True} if group == "tied" else {}
    model = save_family(family, root / "model", **tying | overrides)
    features = {
        name: save_adapter(model, root / name, seed, **settings)
        for seed, (name, settings) in enumerate(GROUPS[group].items(), 1)
    }
    return model, save_adapter(model, root / "plain"), features


def prompt_for(settings, length, seed=0):
    """It has the tokens whose rows the features change, and any that the adapter adds."""
    size = settings.get("vocab_size", VOCAB_SIZE)
    [prompt] = random_prompts([length], seed)
    return [token % size for token in prompt] + [size - 1, *TOKENS, size - 2]


def whole_batch(group, plain, features, length):
    """Prompts and adapters: every feature at two scales, between a plain adapter and a base row."""
    rows = [({}, plain), ({}, None)]
    for name, adapter in features.items():
        rows += [(GROUPS[group][name], one) for one in (adapter, scaled(adapter, 0.6))]
    prompts = [prompt_for(settings, length, seed) for seed, (settings, _) in enumerate(rows)]
    return prompts, [adapter for _, adapter in rows]
