"""The server's names on a platform whose resolver gives only `Adapter`'s documented fields."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import copy_adapter
from tests.support.serving import check_error, on_a_thread
from vllm_lora.lora.request import LoRARequest
from vllm_lora.lora.store import AdapterStore


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    """With `inner`, the resolver reads that subfolder of a path, which no copy has."""
    resolve, root = AdapterStore.resolve, tmp_path / "root"
    root.mkdir()
    monkeypatch.setattr(AdapterStore, "recall", lambda *_: None)

    def start(*flags, inner=""):
        def plain(store, request):
            adapter = resolve(store, LoRARequest(request.name, 1, Path(request.path, inner)))
            return dataclasses.replace(adapter, source=None, tokenizer_key=None)

        monkeypatch.setattr(AdapterStore, "resolve", plain)
        state = "--state-dir", tmp_path / "state"
        return on_a_thread(model, "--enable-lora", "--lora-dir", root, *state, *flags)

    return start


@pytest.mark.parametrize("template_folder", ["run", "run/checkpoint-5"])
def test_every_kind_of_name_has_its_weights_and_template(
    start, model, peft, adapters, tmp_path, template_folder
):
    run, tokenizer = tmp_path / "root" / "run", AutoTokenizer.from_pretrained(model)
    copy_adapter(adapters[0], run / "checkpoint-5")
    (run.parent / template_folder / "chat_template.jinja").write_text("a {{ messages[0].content }}")
    with start("--lora-modules", f"flag={run}") as server:
        assert server.load("loaded", run).status == 200
        for name in "flag", "loaded", "run":
            body = {"model": name, "messages": [{"role": "user", "content": "fox"}]}
            assert tokenizer.decode(server.call("/tokenize", body).json["tokens"]) == "a fox"
            assert server.text(name) == peft(adapters[0])


def test_a_load_outlives_its_folder_and_a_restart(start, peft, adapters, tmp_path):
    with start() as server:
        assert server.load("a", copy_adapter(adapters[0], tmp_path / "a").path).status == 200
    shutil.rmtree(tmp_path / "a")
    with start() as server:
        assert server.text("a") == peft(adapters[0])


def test_what_cannot_be_read_from_a_copy_is_served_and_not_restored(
    start, peft, adapters, tmp_path, caplog
):
    copy_adapter(adapters[1], tmp_path / "own" / "compiled")
    with start() as server:
        server.load("a", adapters[0].path)
    with start(inner="compiled") as server:
        assert server.load("a", tmp_path / "own", load_inplace=True).status == 200
        assert server.text("a") == peft(adapters[1]) and "'a' has no copy" in caplog.text
        assert not list(tmp_path.glob("state/adapters/*"))
    with start() as server:
        check_error(server.call("/v1/completions", {"model": "a", "prompt": "fox"}), 404)
