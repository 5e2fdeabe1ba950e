"""An adapter is the same adapter however its folder, file and keys are laid out."""

import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from tests.support import copy_adapter, edit_json, greedy, save_adapter, tokens_of, train
from vllm_lora.lora.request import LoRARequest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG, WEIGHTS, BIN = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."


def answer(llm, path):
    return llm.generate("hello", greedy(4), lora_request=LoRARequest("a", 1, path))


@pytest.mark.parametrize("is_zip", [True, False])
def test_bin_weights(llm, model, oracle, tmp_path, is_zip):
    adapter = save_adapter(model, tmp_path / "safe", use_dora=True)
    train(model, use_dora=True).save_pretrained(tmp_path / "bin", safe_serialization=False)
    if not is_zip:  # torch's older format, with parameters and views as trainers leave them.
        state = torch.load(tmp_path / "bin" / BIN)
        state = {key: torch.nn.Parameter(v.t().contiguous().t()) for key, v in state.items()}
        torch.save(state, tmp_path / "bin" / BIN, _use_new_zipfile_serialization=False)
        try:
            torch.load(tmp_path / "bin" / BIN, weights_only=True)
        except pickle.UnpicklingError:  # Newer releases read it only by running its code.
            with pytest.raises(ValueError, match=r"older format.*as safetensors"):
                answer(llm, tmp_path / "bin")
            torch.save(state, tmp_path / "bin" / BIN)
    oracle.check(answer(llm, tmp_path / "bin"), [adapter])


def test_a_file_as_the_path(make_llm, oracle, adapters, tmp_path):
    llm = make_llm(max_cpu_loras=1)  # So that each is also read back from its own file.
    copy_adapter(adapters[0], tmp_path / "a")
    flipped = {
        k: -v if "lora_B" in k else v for k, v in load_file(tmp_path / "a" / WEIGHTS).items()
    }
    torch.save(flipped, tmp_path / "a" / BIN)
    chosen = [LoRARequest("a", 1, tmp_path / "a" / name) for name in ("", CONFIG, WEIGHTS, BIN)]
    expected = [adapters[0]] * 3 + [LoRARequest("a", 1, adapters[0].path, lora_scale=-1)]
    oracle.check(llm.generate(["hello"] * 4, greedy(4), lora_request=chosen), expected)
    with pytest.raises(ValueError, match="neither its config nor its weights"):
        answer(llm, tmp_path / "a/README.md")


def test_a_trainers_output_folder(llm, oracle, adapters, tmp_path):
    run = tmp_path / "run [1] é"
    copy_adapter(adapters[0], run / "checkpoint-900")
    for stray in "training_args.bin", "runs/events", "checkpoint-900/optimizer.pt", ".DS_Store":
        (run / stray).parent.mkdir(exist_ok=True)
        (run / stray).write_text("not weights")
    oracle.check(answer(llm, run), adapters[:1])
    shutil.copy(run / "checkpoint-900" / CONFIG, run)  # Some trainers write it before they start.
    oracle.check(answer(llm, run), adapters[:1])
    copy_adapter(adapters[1], run / "checkpoint-1000")
    with pytest.raises(ValueError, match="2 adapters: 'checkpoint-900', 'checkpoint-1000'"):
        answer(llm, run)
    copy_adapter(adapters[2], run)
    oracle.check(answer(llm, run), adapters[2:])


@pytest.mark.parametrize("inner", ["sql", "checkpoint-7/sql"])
def test_a_named_adapter_in_its_subfolder(llm, oracle, adapters, tmp_path, inner):
    copy_adapter(adapters[0], tmp_path / inner)
    oracle.check(answer(llm, tmp_path), adapters[:1])
    for folder in tmp_path, (tmp_path / inner).parent, tmp_path / inner:  # The nearest counts.
        (folder / "chat_template.jinja").write_text(str(folder))
        assert llm.get_tokenizer(LoRARequest("a", 1, tmp_path)).chat_template == str(folder)


def test_a_pipe_in_place_of_a_file_does_not_hang(llm, adapters, tmp_path):
    copy_adapter(adapters[0], tmp_path)
    (tmp_path / WEIGHTS).unlink()
    os.mkfifo(tmp_path / WEIGHTS)
    for path in tmp_path, tmp_path / WEIGHTS, "a\0b", "x" * 5000:
        with pytest.raises(ValueError, match="Cannot load adapter"):
            answer(llm, path)


def respell(key, rng, prefix, name, is_bare):
    segments = key.removeprefix(PREFIX).removeprefix("model." * is_bare).split(".")
    for index, segment in enumerate(segments):
        if segment.startswith(("lora_", "trainable_tokens")) and name:
            segments[index] += f".{name}" + ".weight" * ("magnitude" in segment)
    for wrapper in "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module":
        if rng.random() < 0.3:
            segments.insert(rng.randrange(len(segments) - 1), wrapper)
    return prefix + ".".join(segments)


def test_any_spelling_of_the_keys_is_the_same_adapter(llm, model, tmp_path):
    targets = ["q_proj", "embed_tokens", "down_proj"]
    extras = {"modules_to_save": ["norm"], "trainable_token_indices": {"lm_head": [4]}}
    clean = save_adapter(model, tmp_path / "clean", use_dora=True, target_modules=targets, **extras)
    resolve, rng = llm.llm_engine.lora_manager.resolve, random.Random(0)
    prefixes = ["", PREFIX, PREFIX * 2, f"module.{PREFIX}", f"_orig_mod.{PREFIX}", "model."]
    for trial in range(60):
        style = rng.choice(prefixes), rng.choice([None, "default", "my-task"]), rng.random() < 0.3
        tensors = load_file(Path(clean.path) / WEIGHTS)
        respelt = copy_adapter(clean, tmp_path / str(trial))
        save_file(
            {respell(k, rng, *style): v for k, v in tensors.items()}, Path(respelt.path) / WEIGHTS
        )
        assert resolve(respelt).digest == resolve(clean).digest


def test_an_adapter_trained_on_the_bare_backbone(llm, model, tmp_path):
    """Its patterns lack the prefix too, and a missed one would change the scale silently."""
    settings = {"target_modules": r"layers\.\d\.mlp\.up_proj", "alpha_pattern": {"^layers.1.*": 40}}
    config = LoraConfig(init_lora_weights=False, **settings)
    get_peft_model(AutoModel.from_pretrained(model), config).save_pretrained(tmp_path / "bare")
    full = shutil.copytree(tmp_path / "bare", tmp_path / "full")
    tensors = load_file(tmp_path / "bare" / WEIGHTS)
    save_file({k.replace(PREFIX, PREFIX + "model."): v for k, v in tensors.items()}, full / WEIGHTS)
    edit_json(full / CONFIG, target_modules=["up_proj"], alpha_pattern={"layers.1.*": 40})
    outputs = [answer(llm, path)[0] for path in (tmp_path / "bare", full)]
    assert outputs[0].outputs[0].logprobs == outputs[1].outputs[0].logprobs
    assert tokens_of(outputs[:1]) != tokens_of(llm.generate("hello", greedy(4)))


def test_new_embeddings_that_are_a_broken_link_are_named(llm, adapters, tmp_path):
    own = copy_adapter(adapters[0], tmp_path)
    (tmp_path / "new_embeddings.safetensors").symlink_to("gone")
    with pytest.raises(ValueError, match=r"new_embeddings\.safetensors is a link"):
        llm.add_lora(own)
