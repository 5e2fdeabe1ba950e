"""What a limited key learns from cards and from adapters' errors."""

import shutil

import pytest

from tests.support import copy_adapter, edit_json
from tests.support.serving import check_error, events, on_a_thread

KEYS = """
[[keys]]
name = "acme"
key = "sk-acme"
models = ["acme/*"]

[[keys]]
name = "zeta"
key = "sk-zeta"
models = ["zeta", "base"]
"""
REQUEST = {"prompt": "the fox", "max_tokens": 2}


@pytest.fixture
def admin(model, adapters, tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    copy_adapter(adapters[0], tmp_path / "it's" / "acme" / "ner")
    flags = "--enable-lora", "--max-cpu-loras=1", "--lora-dir", tmp_path / "it's"
    flags += "--lora-modules", f"acme/sql={adapters[1].path}", f"zeta={adapters[2].path}"
    flags += "--api-key", "sk-admin", "--api-keys-file", tmp_path / "keys.toml"
    with on_a_thread(model, *flags, "--state-dir", tmp_path / "state", key="sk-admin") as server:
        yield server


def test_cards_have_no_path_and_no_parent_that_the_key_may_not_use(admin, adapters):
    def cards(key):
        return [(c.id, c.root, c.parent) for c in admin.with_key(key).client.models.list()]

    assert cards("sk-acme") == [("acme/sql", "acme/sql", None), ("acme/ner", "acme/ner", None)]
    assert cards("sk-zeta") == [("base", "base", None), ("zeta", "zeta", "base")]
    assert admin.with_key("sk-acme").client.models.retrieve("acme/ner").root == "acme/ner"
    assert ("zeta", adapters[2].path, "base") in cards("sk-admin")


def test_a_broken_adapters_error_has_no_path(admin, tmp_path, caplog):
    config, body = tmp_path / "it's/acme/ner/adapter_config.json", REQUEST | {"model": "acme/ner"}
    edit_json(config, peft_type="IA3")
    for cause in "IA3", "server's log":
        response = admin.with_key("sk-acme").call("/v1/completions", body)
        check_error(response, 400, "acme/ner", cause)
        assert tmp_path.name not in response.text
        check_error(admin.call("/v1/completions", body), 400, str(tmp_path))
        config.write_text("{")  # The cause itself now has a path.
    assert f"{config} is not valid JSON" in caplog.text


def test_nor_has_the_error_of_a_step_that_cannot_read_an_adapter_back(admin, tmp_path, caplog):
    admin.text("zeta")
    shutil.rmtree(tmp_path / "state" / "adapters")
    acme, body = admin.with_key("sk-acme"), REQUEST | {"model": "acme/sql"}
    whole, stream = (acme.call("/v1/completions", body | {"stream": s}) for s in (False, True))
    check_error(whole, 400, "acme/sql", "server's log")
    assert events(stream.text) == [whole.json] and tmp_path.name not in whole.text
    assert str(tmp_path) in caplog.text
    check_error(admin.call("/v1/completions", body), 400, str(tmp_path))
