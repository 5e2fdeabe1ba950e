"""Preallocated files are told from what PEFT saves."""

import random
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import ROOT, copy_adapter, save_adapter
from tests.support.features import EMBED, HEAD, UNTIED
from vllm_lora.lora.peft_format.holes import require_no_holes
from vllm_lora.lora.sources.local import locate

WEIGHTS = "adapter_model.safetensors"


def check(folder):
    require_no_holes(locate(folder))


def is_refused(path, content, start, stop):
    path.write_bytes(content[:start] + bytes(len(content[start:stop])) + content[stop:])
    try:
        check(path.parent)
    except ValueError as error:
        return "preallocated" in str(error) and "/v1/load_lora_adapter" in str(error)
    return False


@pytest.mark.parametrize("index", range(3))
def test_a_missing_tail_or_page_is_found_wherever_it_is(adapters, tmp_path, index):
    path = Path(copy_adapter(adapters[index], tmp_path).path, WEIGHTS)
    content, rng = path.read_bytes(), random.Random(index)
    first = 8 + int.from_bytes(content[:8], "little")
    assert not is_refused(path, content, 0, 0)
    tails = [first, len(content) - 16, *rng.sample(range(first, len(content) - 16), 60)]
    tails += [len(content) - tensor.nbytes for tensor in load_file(path).values()]
    for start in tails:
        assert is_refused(path, content, start, len(content)), start
    for start in range(-(-first // 4096) * 4096, len(content) - 16, 4096):
        assert is_refused(path, content, start, start + 4096), start


def test_a_torch_archive_with_a_missing_page(adapters, tmp_path):
    copy_adapter(adapters[2], tmp_path)
    torch.save(load_file(tmp_path / WEIGHTS), path := tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    content = path.read_bytes()
    assert not is_refused(path, content, 0, 0) and is_refused(path, content, 8192, 8192 + 512)


@pytest.mark.parametrize("feature", ["dora", "saved embedding and head", "saved norms", "tokens"])
def test_the_tail_of_an_adapter_with_more_than_factors(model, tmp_path, feature):
    save_adapter(model, tmp_path, **UNTIED[feature])
    content = (tmp_path / WEIGHTS).read_bytes()
    assert not is_refused(tmp_path / WEIGHTS, content, 0, 0)
    assert is_refused(tmp_path / WEIGHTS, content, len(content) - 200, len(content))


@pytest.mark.parametrize("num_steps", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_peft_saves_early_in_training_passes(model, tmp_path, num_steps, dtype):
    """B starts at zero, and so does an embedding's A, whose unseen tokens stay there."""
    targets = ["q_proj", "v_proj", "up_proj", EMBED, HEAD]
    base = AutoModelForCausalLM.from_pretrained(model)
    base.get_input_embeddings().weight.data[-3:] = 0  # Padding.
    tuned = get_peft_model(base, LoraConfig(target_modules=targets, use_dora=True))
    optimizer, tokens = torch.optim.AdamW(tuned.parameters()), torch.tensor([[5, 6, 7]])
    for _ in range(num_steps):
        tuned(tokens, labels=tokens).loss.backward()
        optimizer.step()
    tuned.to(dtype).save_pretrained(tmp_path, save_embedding_layers=True)
    assert not is_refused(tmp_path / WEIGHTS, (tmp_path / WEIGHTS).read_bytes(), 0, 0)


@pytest.mark.parametrize("method", ["ties", "dare_linear", "magnitude_prune", "cat"])
def test_pefts_pruned_and_padded_merges_pass(model, tmp_path, method):
    for seed, targets in enumerate([["q_proj", "v_proj"], ["q_proj", "up_proj"]]):
        save_adapter(model, tmp_path / str(seed), seed, r=16, target_modules=targets)
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path / "0")
    merged.load_adapter(tmp_path / "1", "other")
    merged.add_weighted_adapter(["default", "other"], [1, 1], "both", method, density=0.1)
    merged.save_pretrained(tmp_path / "out", selected_adapters=["both"])
    path = tmp_path / "out" / "both" / WEIGHTS
    assert any((tensor == 0).any() for tensor in load_file(path).values())
    assert not is_refused(path, path.read_bytes(), 0, 0)


def test_a_layer_that_was_left_untrained_passes(adapters, tmp_path):
    copy_adapter(adapters[0], tmp_path)
    tensors = load_file(Path(adapters[0].path, WEIGHTS))
    frozen = {k: torch.zeros_like(t) for k, t in tensors.items() if "1." in k and "lora_B" in k}
    save_file(tensors | frozen, tmp_path / WEIGHTS)
    assert frozen and not is_refused(tmp_path / WEIGHTS, (tmp_path / WEIGHTS).read_bytes(), 0, 0)


def test_the_trained_examples_pass():
    paths = list(ROOT.glob(f"examples/adapters/*/{WEIGHTS}"))
    assert paths
    for path in paths:
        check(path.parent)
