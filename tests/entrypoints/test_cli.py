import pytest
import torch
from transformers import AutoTokenizer

from vllm_lora.entrypoints.cli import main


def test_generate_prints_pefts_answers_from_one_batch(model, oracle, adapters, steps, capsys):
    flags = [word for adapter in adapters for word in ("--lora", f"{adapter.name}={adapter.path}")]
    assert main(["generate", model, *flags, "--prompt", "the fox", "--max_tokens", "8"]) == 0
    tokenizer, expected = AutoTokenizer.from_pretrained(model), ""
    prompt = torch.tensor([tokenizer.encode("the fox")])
    for adapter in (None, *adapters):
        tokens = oracle.model(adapter).generate(prompt, do_sample=False, max_new_tokens=8)
        text = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
        expected += f"[{adapter.name if adapter else 'base'}] {text}\n"
    assert capsys.readouterr().out == expected
    assert len(steps[0]) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora", "a=/no/such/adapter"], "not found"),
        (["--lora", "a=x", "a=y"], "names must differ"),
        (["--lora", "base=x"], "Rename"),
        (["--lora-modules", "base=x"], "Rename"),
        (["--override-neuron-config", '{"lora_modules": ["base=x"]}', "--enable-lora"], "Rename"),
        (["--lora", "a=~nobody-here/x"], "not found"),
        (["--tokenizer", "~nobody-here/x"], "tokenizer"),
        (["--generation-config", "~nobody-here/x"], "generation_config"),
        (["--log-level", "debug"], "log_level"),
        (["--device", "tpu"], "cpu"),
        (["--max-tokens", "0"], "max_tokens"),
    ],
)
def test_errors_are_one_line(model, capsys, flags, message):
    assert main(["generate", model, "--prompt", "a", *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_platforms(capsys):
    assert main(["platforms"]) == 0
    statuses = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert statuses["cpu"].startswith("available")
    assert statuses["neuron"].startswith("unavailable: ")
    assert "cuda" in statuses


@pytest.mark.parametrize("path", ["~nobody-here/x", "/" + "x" * 300])
def test_a_path_that_leads_nowhere(model, capsys, path):
    for words in (
        ["generate", path, "--prompt", "a"],
        ["inspect", model, "--model", path],
        *(["serve", model, flag, path] for flag in ("--chat-template", "--config")),
    ):
        assert main(words) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert path[:10] in line
