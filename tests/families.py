"""A tiny random model of each architecture, written by transformers, and checks for all devices."""

from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import (
    BOS,
    EOS,
    VOCAB_SIZE,
    Oracle,
    byte_level_tokenizer,
    greedy,
    random_prompts,
    save_adapter,
)

WINDOW = 11

_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_SECOND_LAYER_SLIDES = {
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "max_window_layers": 1,
}
# By model_type. Windows and soft caps are small enough to change the result.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "qwen2": _LLAMA | _SECOND_LAYER_SLIDES,
    "qwen3": _LLAMA | _SECOND_LAYER_SLIDES | {"head_dim": 20},
    "phi": _LLAMA
    | {
        "hidden_size": 160,  # Heads of 80, of which 32 turn, as in Phi-2.
        "num_attention_heads": 2,
        "partial_rotary_factor": 0.4,
        "initializer_range": 0.1,
    },
    "phi3": _LLAMA | {"sliding_window": WINDOW, "partial_rotary_factor": 0.5},
    "gemma2": _LLAMA
    | {
        "head_dim": 20,
        "query_pre_attn_scalar": 9,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 6.0,
    },
    "gpt2": {"n_embd": 72, "n_inner": 100, "n_layer": 2, "n_head": 3, "n_positions": 256},
}


def save_family(name, folder, dtype=torch.float32, **overrides):
    """A `name` that is not in FAMILIES gets Llama's sizes."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **_SHARED | FAMILIES.get(name, _LLAMA) | overrides)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start as the identity, which would hide faults.
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(dtype).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


class Case(NamedTuple):
    model: str
    mixed: list  # An adapter on every linear layer, the base model, and one on the MLP's output.
    oracle: Oracle


def save_case(name, folder, dtype=torch.float32, **overrides):
    model = save_family(name, folder / "model", dtype, **overrides)
    layout = {"fan_in_fan_out": name == "gpt2"}
    everywhere = save_adapter(model, folder / "all", 0, **layout)
    targets = r".*mlp\.(down_proj|fc2|c_proj)"
    narrow = save_adapter(
        model, folder / "mlp", 1, r=17, lora_alpha=17, target_modules=targets, **layout
    )
    return Case(model, [everywhere, None, narrow], Oracle(model))


def rewrite_weights(folder, change):
    path = f"{folder}/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(weights), path, metadata={"format": "pt"})


def check_phi_with_huge_scores(folder, start):
    """Each score gains 768² / √80, which is past float16's range and cancels in the softmax.
    `start(model)` gives the engine."""

    def with_constant(value):
        def change(weights):
            for name, tensor in weights.items():
                if "q_proj" in name or "k_proj" in name:
                    tensor[79::80] = value if name.endswith("bias") else 0  # It does not turn.
            return weights

        model = save_family("phi", folder / str(value), torch.float16)
        rewrite_weights(model, change)
        return model

    plain, huge, prompts = with_constant(0), with_constant(768), random_prompts([20])
    assert Oracle(huge, torch.float16).logits(prompts[0]).isnan().all()
    Oracle(plain).check(start(huge).generate(prompts, greedy(3)), [None], tolerance=0.05)
