import dataclasses

import pytest

from tests.support.serving import read_arguments
from vllm_lora import AsyncEngineArgs

CONFIG = """\
# A comment.
model: from-file
port: 9000
api-key: 0123
enable_lora: true
enable-prefix-caching: false
max-model-len:
lora-modules:
  - a=/one
  - {name: b, path: /two}
served-model-name: [no, -x]
override-neuron-config:
  skip_warmup: true
"""


def test_every_engine_argument_is_a_flag_with_its_own_default():
    assert read_arguments("m")[0] == read_arguments("--model", "m")[0] == AsyncEngineArgs("m")
    for field in dataclasses.fields(AsyncEngineArgs):
        if isinstance(field.default, bool):
            flag = f"--{'no-' * field.default}{field.name}"
            assert getattr(read_arguments("m", flag)[0], field.name) is not field.default
    flags = "--dtype=half", "--override-neuron-config", '{"a": 1}', "--tensor-parallel-size", 2
    engine, _ = read_arguments("m", *flags, "--lora-modules", "a=b", "--lora-modules", "c=d")
    assert (engine.dtype, engine.override_neuron_config) == ("half", {"a": 1})
    assert (engine.tensor_parallel_size, engine.lora_modules) == (2, ["a=b", "c=d"])


def test_vllms_shorter_spellings():
    words = "-tp 2 -pp=1 -O3 --max-model-len auto --max-num-batched-tokens 1.5k --hf-token"
    words += " --kv_cache_memory_bytes=2G -sc.method ngram --speculative_config.prompt_lookup_max=4"
    words += " --hf-overrides.rope_scaling.factor 2.5 --hf-overrides.tie_word_embeddings False"
    assert read_arguments("m", *words.split())[0] == AsyncEngineArgs(
        "m",
        tensor_parallel_size=2,
        optimization_level=3,
        max_model_len=-1,
        max_num_batched_tokens=1500,
        hf_token=True,
        kv_cache_memory_bytes=2 * 2**30,
        speculative_config={"method": "ngram", "prompt_lookup_max": 4},
        hf_overrides={"rope_scaling": {"factor": 2.5}, "tie_word_embeddings": False},
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--api-kye secret --other=secret", "arguments: --api-kye --other\n"),
        ("secret", "follows no flag"),
        ("--max-model-len 1.0005k", "whole number"),
        ("--max-model-len infk", "whole number"),
        ("-sc.method", "needs a value"),
        ("-sc.a 1 -sc.a.b 2", "keys under it"),
        ("-sc {} -sc.a 1", "one form"),
    ],
)
def test_a_faulty_command_line_shows_no_stray_value(capsys, words, message):
    with pytest.raises((SystemExit, ValueError)) as caught:
        read_arguments("m", *words.split())
    shown = capsys.readouterr().err + str(caught.value)
    assert message in shown and "secret" not in shown


def test_no_key_shows_in_the_settings(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-one")
    assert read_arguments("m")[1].api_key == ["secret-one"]
    settings = read_arguments("m", "--api-key", "secret-two")[1]
    assert settings.api_key == ["secret-two"] and "secret" not in repr(settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_lies_under_the_command_line(tmp_path, encoding):
    (file := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    engine, settings = read_arguments("--config", file)
    assert (engine.model, settings.port, settings.api_key) == ("from-file", 9000, ["0123"])
    assert (engine.enable_lora, engine.enable_prefix_caching) == (True, False)
    assert engine.create_engine_config().lora.modules == (("a", "/one"), ("b", "/two"))
    assert settings.served_model_name == ["no", "-x"] and engine.max_model_len is None
    assert engine.override_neuron_config == {"skip_warmup": True}
    engine, settings = read_arguments("m", "--port=8000", "--api-key=k", "--config", file)
    assert (engine.model, settings.port, settings.api_key) == ("m", 8000, ["k"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key: [secret", "line 1"),
        ("api-key secret", "flag-name: value"),
        ("api-key:", "empty"),
        ("", "flag-name: value"),
        ("[secret]: 1", "not valid YAML"),
        ("api-key: !secret x", "line 1"),
        ("<<: {api-key: secret}", "flag-name: value"),
        ("api-kye: secret", "'api-kye', which is no flag"),
        ("port: many", "port"),
        ("port: [1, 2]", "one value"),
        ("port: 1\nport: 2", "twice"),
        ("enable-lora: maybe", "true or false"),
    ],
)
def test_a_faulty_config_file(tmp_path, text, message):
    (file := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(ValueError, match=message) as caught:
        read_arguments("m", "--config", file)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")
