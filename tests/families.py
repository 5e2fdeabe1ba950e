"""A tiny random model of each architecture, written by transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import BOS, EOS, VOCAB_SIZE, byte_level_tokenizer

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
