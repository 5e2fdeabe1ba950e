import dataclasses

import pytest

from tests.serving import read_arguments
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
