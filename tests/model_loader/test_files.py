"""A base model's files: as editors save them, beside an adapter, and from a Hub that fails."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from tests.support import CHAT_TEMPLATE, edit_json, greedy
from vllm_lora import LLM, SamplingParams
from vllm_lora.exceptions import SourceUnavailableError
from vllm_lora.lora.request import LoRARequest
from vllm_lora.storage import remote as remote_storage

HELLO = [{"role": "user", "content": "naïve\ncafé"}]
END = 7  # An end token that only generation_config.json knows.


@pytest.fixture
def folder(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[1, END])
    return folder


@pytest.fixture
def from_hub(hub, folder, tmp_path):
    def load(**arguments):
        hub.publish("org/model", folder)
        return LLM("org/model", download_dir=str(tmp_path / "cache"), **arguments)

    return load


@pytest.fixture
def check(model, oracle):
    def run(llm):
        """It has the model's weights, chat template and end tokens."""
        [output] = llm.chat(HELLO, greedy(4))
        assert output.prompt_token_ids == AutoTokenizer.from_pretrained(model).apply_chat_template(
            HELLO, add_generation_prompt=True, return_dict=False
        )
        oracle.check([output], [None])
        [output] = llm.generate("a", SamplingParams(logit_bias={END: 99}))
        assert output.outputs[0].token_ids == [END]

    return run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pattern", ["*.jinja", "*.j*"])
def test_text_files_as_windows_saves_them(folder, from_hub, check, model, encoding, pattern):
    for path in folder.glob(pattern):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    for llm in LLM(folder), LLM(model, tokenizer=folder), from_hub():
        assert llm.get_tokenizer().chat_template == CHAT_TEMPLATE
    check(LLM(folder))
    check(from_hub())


def test_a_template_in_a_legacy_encoding_is_named(folder):
    (folder / "chat_template.jinja").write_text("{{ 'café' }}", "cp1252")
    with pytest.raises(ValueError, match=r"chat_template\.jinja is not Unicode text"):
        LLM(folder)
    with pytest.raises(ValueError, match="is not Unicode text"):
        LLM(folder, chat_template=folder / "chat_template.jinja")


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_a_model_with_an_adapter_in_its_folder(
    folder, from_hub, hub, check, adapters, tmp_path, weights
):
    shutil.copy(Path(adapters[0].path, "adapter_config.json"), folder)
    check(LLM(folder))  # A merge leaves the config behind.
    shutil.copy(Path(adapters[0].path, "adapter_model.safetensors"), folder / weights)
    copy = remote_storage.download_model(f"file://{folder}", str(tmp_path))
    for load in (lambda: LLM(folder)), (lambda: LLM(copy)), from_hub:
        with pytest.raises(ValueError, match=r"both a model's weights and an adapter.*LoRARequest"):
            load()
    assert hub.downloads() == {"config.json"}


def test_such_a_folder_is_served_as_an_adapter(folder, llm, oracle, adapters):
    shutil.copytree(adapters[0].path, folder, dirs_exist_ok=True)
    outputs = llm.generate("the fox", greedy(), lora_request=LoRARequest("a", 1, folder))
    oracle.check(outputs, adapters[:1])


@pytest.mark.parametrize("listing_fails", [False, True])
@pytest.mark.parametrize(
    "name",
    ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"],
)
def test_a_file_that_the_hub_fails_to_give_is_not_absent(from_hub, hub, check, name, listing_fails):
    hub.failing = {name: 503} | ({"": 404} if listing_fails else {})
    with pytest.raises(SourceUnavailableError, match=f"nothing of {name}.*503"):
        from_hub()
    for hub.failing in {"": 404} if listing_fails else {}, {"*": 503}:
        check(from_hub())


def test_a_hub_that_is_down_with_nothing_cached(from_hub, hub):
    hub.failing["*"] = 503
    with pytest.raises(SourceUnavailableError, match="Cannot load model 'org/model'"):
        from_hub()


def test_a_tokenizer_from_another_repository(model, folder, hub, tmp_path):
    hub.publish("org/tokenizer", folder)
    arguments = {"tokenizer": "org/tokenizer", "download_dir": str(tmp_path / "cache")}
    hub.failing["chat_template.jinja"] = 503
    with pytest.raises(SourceUnavailableError, match=r"nothing of chat_template\.jinja"):
        LLM(model, **arguments)
    hub.failing.clear()
    assert LLM(model, **arguments).get_tokenizer().chat_template == CHAT_TEMPLATE


def test_a_mirror_that_forbids_the_files_that_do_not_exist(from_hub, hub, check):
    hub.missing_status = 403
    check(from_hub())


def test_a_mirror_with_a_plain_404_and_no_listing(from_hub, hub, check):
    hub.failing = dict.fromkeys(["", "adapter_config.json"], 404)
    check(from_hub())


def test_every_vocabulary_file_is_there_for_transformers_to_choose(folder, from_hub, hub):
    """Release 4 builds some tokenizers from these, even beside a tokenizer.json."""
    for name in "tokenizer.model", "vocab.json", "merges.txt":
        (folder / name).write_text(json.dumps({name: 0}))
    from_hub()
    assert hub.downloads() == {path.name for path in folder.iterdir()}


def test_offline_a_file_known_to_exist_is_not_absent(from_hub, hub, check, tmp_path, monkeypatch):
    from_hub()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    check(from_hub())
    next((tmp_path / "cache").glob("*/snapshots/*/generation_config.json")).unlink()
    with pytest.raises(ValueError, match=r"generation_config\.json is not in the Hub's cache"):
        from_hub()
    assert not hub.requests
