"""Tiny random models and adapters, written by transformers and PEFT, and PEFT as the oracle."""

import copy
import dataclasses
import json
import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from vllm_lora import SamplingParams
from vllm_lora.lora.request import LoRARequest

ROOT = Path(__file__).parents[2]
VOCAB_SIZE = 333
BOS, EOS = 0, 1
LLAMA_SIZES = {  # They fill no vector register evenly.
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
# Beside an adapter: the size that its user would resize the vocabulary to before loading it.
RESIZED = "resized_to.txt"
CORPUS = ["the quick brown fox jumps over the lazy dog", "naïve café, 日本語のテキスト 🙂 and more"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def byte_fallback_tokenizer():
    """Llama 2's kind: spaces are ▁, the first is dropped, and rare characters become bytes."""
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thefox.n"]
    merges = [("▁", "f"), ("▁", "n"), ("▁n", "o")]
    vocabulary = {name: index for index, name in enumerate([*names, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_model(folder, dtype=torch.float32, max_shard_size="1GB", **overrides):
    return save_random("llama", folder, LLAMA_SIZES | overrides, dtype, max_shard_size)


def save_random(model_type, folder, settings, dtype, max_shard_size="1GB"):
    """The vocabulary is larger than the tokenizer's."""
    shared = {
        "vocab_size": VOCAB_SIZE,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shared | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start as the identity, which would hide faults.
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


def train(model, seed=0, vocab_size=None, **settings):
    """A PEFT model in which everything trainable has moved from where it starts."""
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    torch.manual_seed(seed)
    base = model
    if not isinstance(model, torch.nn.Module):
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    peft_model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(settings)))
    for name, parameter in peft_model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += torch.randn_like(parameter) * (0.02 if "embedding_A" in name else 0.1)
    return peft_model


def save_adapter(model, folder, seed=0, dtype=torch.float32, vocab_size=None, **settings):
    train(model, seed, vocab_size, **settings).to(dtype).save_pretrained(folder)
    if vocab_size:
        (Path(folder) / RESIZED).write_text(str(vocab_size))
    return LoRARequest(Path(folder).name, seed + 1, folder)


def scaled(adapter, scale):
    return dataclasses.replace(adapter, lora_scale=scale)


def copy_adapter(adapter, folder):
    shutil.copytree(adapter.path, folder, dirs_exist_ok=True)
    return LoRARequest(adapter.name, adapter.adapter_id, folder)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def random_prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(2, VOCAB_SIZE), k=length) for length in lengths]


def greedy(max_tokens=12, **fields):
    defaults = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **defaults | fields)


def drain(engine):
    """Every output that the engine still has to give."""
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def check_idle(engine):
    """Nothing is queued, and no block or adapter has leaked."""
    engine.audit()
    stats = engine.stats()
    assert not (stats.running or stats.waiting or stats.num_used_blocks or stats.num_leases)


def run_python(*words, **variables):
    """In a new process that imports this checkout. Returns what it printed."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "platforms", "kernels"))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    command = [sys.executable, *map(str, words)]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def tokens_of(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def _with_whole_change_scaled(base, path, config, scale):
    """PEFT's model, with the part that it takes out of each base weight scaled as the factors are.
    A weight that the adapter saved replaces that one, and is not scaled."""
    before = {name: p.data.clone() for name, p in base.named_parameters(remove_duplicate=False)}
    peft_model, saved = (
        PeftModel.from_pretrained(base, path, config=config),
        load_peft_weights(path),
    )
    for name, layer in peft_model.base_model.model.named_modules():
        if isinstance(layer, LoraLayer) and scale != 1:
            layer.scaling["default"] *= scale
            if f"base_model.model.{name}.base_layer.weight" not in saved:
                weight = layer.get_base_layer().weight
                weight.data = before[f"{name}.weight"].lerp(weight.data, scale)
    return peft_model


class Oracle:
    """PEFT, in float32 by default, with a fresh base model for each adapter."""

    def __init__(self, model, dtype=torch.float32):
        self._folder, self._dtype, self._models = model, dtype, {}

    def model(self, adapter=None):
        key = adapter and (adapter.path, adapter.lora_scale)
        if key not in self._models:
            # Only the eager attention applies Gemma 2's soft cap.
            base = AutoModelForCausalLM.from_pretrained(
                self._folder, dtype=self._dtype, attn_implementation="eager"
            )
            self._models[key] = (self._adapt(base, *key) if adapter else base).eval()
        return self._models[key]

    @staticmethod
    def _adapt(base, path, scale):
        if (Path(path) / RESIZED).exists():
            size = int((Path(path) / RESIZED).read_text())
            base.resize_token_embeddings(size, mean_resizing=False)
        config = LoraConfig.from_pretrained(path)
        if config.init_lora_weights in ("pissa", "olora"):
            return _with_whole_change_scaled(base, path, config, scale)
        config.lora_alpha *= scale
        config.alpha_pattern = {key: alpha * scale for key, alpha in config.alpha_pattern.items()}
        return PeftModel.from_pretrained(base, path, config=config)

    @torch.no_grad()
    def logits(self, token_ids, adapter=None):
        return self.model(adapter)(torch.tensor([token_ids])).logits[0].float()

    def output_logprobs(self, output, sample, adapter):
        logits = self.logits(output.prompt_token_ids + sample.token_ids[:-1], adapter)
        return logits[-len(sample.token_ids) :].log_softmax(-1)

    def check(self, outputs, adapters, tolerance=1e-3, is_greedy=True):
        """Every log-probability is within `tolerance`. At 1e-3, greedy tokens must be PEFT's; at a
        wider tolerance, another token may win only a tie that close."""
        for output, adapter in zip(outputs, adapters, strict=True):
            for sample in output.outputs:
                tokens, expected = sample.token_ids, self.output_logprobs(output, sample, adapter)
                ours = torch.tensor(
                    [at[t].logprob for t, at in zip(tokens, sample.logprobs, strict=True)]
                )
                theirs = expected[range(len(tokens)), tokens]
                torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
                if is_greedy and tolerance <= 1e-3:
                    assert tokens == expected.argmax(-1).tolist()
                elif is_greedy:
                    torch.testing.assert_close(ours, expected.amax(-1), rtol=0, atol=tolerance)
                if adapter is not None:
                    assert self._effect(output, sample, expected) > 0.2, "the adapter has no effect"

    def _effect(self, output, sample, expected):
        if expected.shape[1] != self.model().config.vocab_size:
            return math.inf
        return (expected - self.output_logprobs(output, sample, None)).abs().max()
