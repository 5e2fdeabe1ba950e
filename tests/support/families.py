"""A tiny random model of each architecture, written by transformers, and checks for all devices."""

from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support import (
    LLAMA_SIZES,
    Oracle,
    greedy,
    random_prompts,
    save_adapter,
    save_random,
)

WINDOW = 11

_SECOND_LAYER_SLIDES = {
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "max_window_layers": 1,
}
# By model_type. Windows and soft caps are small enough to change the result.
FAMILIES = {
    "llama": LLAMA_SIZES,
    "mistral": LLAMA_SIZES | {"sliding_window": WINDOW},
    "qwen2": LLAMA_SIZES | _SECOND_LAYER_SLIDES,
    "qwen3": LLAMA_SIZES | _SECOND_LAYER_SLIDES | {"head_dim": 20},
    "phi": LLAMA_SIZES
    | {
        "hidden_size": 160,  # Heads of 80, of which 32 turn, as in Phi-2.
        "num_attention_heads": 2,
        "partial_rotary_factor": 0.4,
        "initializer_range": 0.1,
    },
    "phi3": LLAMA_SIZES | {"sliding_window": WINDOW, "partial_rotary_factor": 0.5},
    "gemma2": LLAMA_SIZES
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
    return save_random(name, folder, FAMILIES.get(name, LLAMA_SIZES) | overrides, dtype)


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
