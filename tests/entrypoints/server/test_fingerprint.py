import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import copy_adapter, edit_json, save_model
from tests.support.serving import lora_flags, on_a_thread, read_arguments
from vllm_lora.entrypoints.server import fingerprint
from vllm_lora.model_loader.info import describe_model


def of_base(model, *flags):
    config = read_arguments(model, *flags)[0].create_engine_config().model
    return fingerprint.base_fingerprint(describe_model(config), config)


def of_replies(server, name):
    """The fingerprint that every kind of reply and chunk has."""
    options, client = {"model": name, "max_tokens": 2}, server.client
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    messages = [{"role": "user", "content": "a"}]
    replies = [
        client.completions.create(prompt="a", **options),
        client.chat.completions.create(messages=messages, **options),
        *client.completions.create(prompt="a", **options | streaming),
        *client.chat.completions.create(messages=messages, **options | streaming),
    ]
    [found] = {reply.system_fingerprint for reply in replies}
    return found


def test_it_follows_the_adapters_content_and_not_its_name(model, adapters, tmp_path):
    for name in "same", "scaled", "worded":
        copy_adapter(adapters[0], tmp_path / name)
    edit_json(tmp_path / "same/adapter_config.json", lora_dropout=0.5)
    edit_json(tmp_path / "scaled/adapter_config.json", lora_alpha=9)
    (tmp_path / "worded/chat_template.jinja").write_text("{{ messages[0].content }}")
    flags = *lora_flags(adapters[:2]), "--lora-dir", tmp_path, "--state-dir", tmp_path / ".state"
    with on_a_thread(model, *flags) as server:
        found = {name: of_replies(server, name) for name in server.names()}
        assert server.load("rank3", tmp_path / "worded", load_inplace=True).status == 200
        assert of_replies(server, "rank3") == found["worded"]
    assert found.pop("same") == found["rank3"] and len(set(found.values())) == 5
    assert all(one.startswith(of_base(model)) for one in found.values())
    with on_a_thread(model, *flags) as server:
        assert of_replies(server, "rank3") == found["worded"]


@pytest.mark.parametrize("is_sampled", [False, True])
def test_it_follows_the_bases_content_and_not_its_place(model, tmp_path, monkeypatch, is_sampled):
    if is_sampled:
        monkeypatch.setattr(fingerprint, "_MAX_WHOLE_BYTES", 0)
    sharded = save_model(tmp_path / "sharded", max_shard_size="100KB")
    tuned, worded = (shutil.copytree(model, tmp_path / name) for name in ("tuned", "worded"))
    assert of_base(model) == of_base(sharded) == of_base(tuned, "--seed=1")
    tensors = load_file(Path(model, "model.safetensors"))
    tensors["lm_head.weight"][slice(None) if is_sampled else 50] += 0.001
    save_file(tensors, tuned / "model.safetensors")
    (worded / "chat_template.jinja").write_text("other")
    found = [
        *map(of_base, (model, tuned, worded)),
        of_base(model, "--dtype=bfloat16"),
        of_base(model, "--hf-overrides", '{"rms_norm_eps": 0.1}'),
        of_base(model, "--load-format=dummy"),
        of_base(model, "--load-format=dummy", "--seed=1"),
    ]
    assert len(set(found)) == len(found)
