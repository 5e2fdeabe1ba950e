import hmac

import openai
import pytest

from tests.support import copy_adapter
from tests.support.serving import JSON, check_error, on_a_thread
from vllm_lora.entrypoints.server.auth import Keys

KEYS = """
[[keys]]
name = "Acme"
key = "sk-acme"
models = ["acme-*", "base"]

[[keys]]
key = "sk-zeta"
models = ["zeta-sql"]
"""
PROMPT = {"prompt": "the fox"}
MODEL_ROUTES = {
    "/v1/completions": PROMPT,
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    "/tokenize": PROMPT,
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def admin(model, adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("access")
    (root / "keys.toml").write_text(KEYS)
    for name in "acme-ner", "zeta-ner":
        copy_adapter(adapters[2], root / name)
    modules = f"acme-sql={adapters[0].path}", f"zeta-sql={adapters[1].path}"
    flags = "--enable-lora", "--lora-dir", root, "--lora-modules", *modules
    flags += "--api-key", "sk-admin", "sk-spare", "--api-keys-file", root / "keys.toml"
    flags += "--enable-prompt-tokens-details", "--allowed-origins", '["https://app.example"]'
    with on_a_thread(model, *flags, key="sk-admin") as endpoint:
        yield endpoint


def test_every_route_but_the_probes_needs_a_key(admin):
    routes = [(r.path, method) for r in admin.server.config.app.routes for method in r.methods]
    assert len(routes) > 12
    for key in None, "sk-admi", "sk-admin1", "SK-ADMIN", "é":
        for path, method in [*routes, ("/unknown", "GET"), ("/v1/models", "OPTIONS")]:
            response = admin.with_key(key).call(path, method=method)
            if path in ("/health", "/ready"):
                assert response.status == 200
            else:
                check_error(response, 401, "Authorization")
                assert response.getheader("WWW-Authenticate") == "Bearer"
    for value, status in ("sk-admin", 401), ("Basic sk-admin", 401), ("bearer  sk-spare", 200):
        assert admin.call("/metrics", headers={"Authorization": value}).status == status
    with pytest.raises(openai.AuthenticationError):
        admin.with_key("wrong").names()


def test_every_key_is_compared_in_full(monkeypatch):
    compared, compare = [], hmac.compare_digest
    monkeypatch.setattr(hmac, "compare_digest", lambda *two: compared.append(two) or compare(*two))
    assert Keys(["a", "bb", "ccc"], None).identify(b"Bearer a").number == 0
    assert [(len(known), len(given)) for known, given in compared] == [(32, 32)] * 3


def test_a_key_lists_and_uses_only_its_models(admin, peft, adapters):
    acme, zeta = admin.with_key("sk-acme"), admin.with_key("sk-zeta")
    assert admin.names() == ["base", "acme-sql", "zeta-sql", "acme-ner", "zeta-ner"]
    assert acme.names() == ["base", "acme-sql", "acme-ner"] and zeta.names() == ["zeta-sql"]
    assert acme.text("acme-sql") == peft(adapters[0]) and acme.text("acme-ner") == peft(adapters[2])
    assert acme.call("/v1/completions", PROMPT).json["model"] == "base"
    for path, body in MODEL_ROUTES.items():
        assert zeta.call(path, body | {"model": "zeta-sql"}).status == 200
        missing = admin.call(path, body | {"model": "missing"})
        check_error(missing, 404)
        for name in "base", "acme-sql", "acme-ner", "zeta-ner":
            response = zeta.call(path, body | {"model": name})
            assert (response.status, response.text) == (404, missing.text.replace("missing", name))
        check_error(zeta.call(path, body), 404)
        check_error(acme.call(path, body | {"model": "acme-ner/../zeta-ner"}), 404)
    check_error(zeta.call("/v1/models/acme-sql"), 404, "does not exist")


def test_only_an_administrator_loads_unloads_and_reads_metrics(admin, adapters):
    acme = admin.with_key("sk-acme")
    check_error(acme.load("acme-new", adapters[0].path), 403, "administrator")
    check_error(acme.unload("acme-sql"), 403)
    check_error(acme.call("/metrics"), 403)
    assert acme.call("/version").status == 200
    assert admin.load("acme-new", adapters[0].path).status == 200 and "acme-new" in acme.names()
    assert admin.unload("acme-new").status == 200


def test_keys_share_no_cached_prefix(admin):
    def num_cached(key, **fields):
        body = {"model": "base", "prompt": list(range(5, 45)), "max_tokens": 1, **fields}
        usage = admin.with_key(key).call("/v1/completions", body).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [num_cached("sk-admin") for _ in range(2)] == [0, 32]
    assert num_cached("sk-acme", cache_salt="0:") == num_cached("sk-acme") == 0
    assert num_cached("sk-spare") == 0 and num_cached("sk-acme") == 32


def test_only_the_allowed_origins_may_call_from_a_browser(admin, server):
    def allowed(endpoint, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = endpoint.with_key(None).call("/v1/completions", None, headers, "OPTIONS")
        return response.getheader("Access-Control-Allow-Origin")

    assert allowed(admin, "https://app.example") == "https://app.example"
    assert allowed(admin, "https://other.example") is allowed(server, "https://app.example") is None
    headers = JSON | {"Origin": "https://app.example"}
    check_error(admin.with_key(None).call("/v1/completions", PROMPT, headers), 401)


@pytest.mark.parametrize(
    "content",
    [
        KEYS.encode("utf-8-sig"),
        KEYS.encode("utf-16"),
        KEYS.replace("\n", "\r\n").encode(),
        KEYS.replace('["zeta-sql"]', "'zeta-sql '").replace("sk-acme", " sk-acme ").encode(),
        b'keys = [{key = "sk-acme", models = ["acme-*"]}, {key = "sk-zeta", models = ["z*"]}]',
    ],
)
def test_keys_files_as_people_save_them(tmp_path, content):
    (tmp_path / "keys.toml").write_bytes(content)
    keys = Keys([], str(tmp_path / "keys.toml"))
    for key, expected in (b"sk-acme", [True, False]), (b"sk-zeta", [False, True]):
        assert (
            list(map(keys.identify(b"Bearer " + key).may_use, ["acme-a", "zeta-sql"])) == expected
        )
    assert keys.identify(b"Bearer ") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one or more keys"),
        ("keys = []", "one or more keys"),
        ('[keys]\nkey = "secret"\nmodels = []', "one or more keys"),
        ('[[key]]\nkey = "secret"\nmodels = []', "one or more keys"),
        ("[[keys]]\nkey = secret", "line 2"),
        ("[secret]\n[secret]", "not valid TOML"),
        ('[[keys]]\nkey = "secret"', "Entry 1"),
        ('[[keys]]\nkey = "a"\nmodels = []\nsecret = ["b"]', "no other field"),
        ('[[keys]]\nkey = ""\nmodels = []', "needs a key"),
        ("[[keys]]\nkey = 123\nmodels = []", "needs a key"),
        ('[[keys]]\nkey = "secret\u200b"\nmodels = []', "ASCII"),
        ('[[keys]]\nkey = "secret"\nmodels = [1]', "strings"),
        ('[[keys]]\nkey = "a"\nmodels = []\ntokens_per_minute = "secret"', "tokens_per_minute"),
        ('[[keys]]\nkey = "secret"\nmodels = []\nrequests_per_minute = 0', "from 1 up"),
        ('[[keys]]\nkey = "secret"\nmodels = []\nmax_concurrent_sequences = true', "whole"),
        ('[[keys]]\nkey = "secret"\nmodels = []\nglobal_priority = "false"', "true or false"),
        ('[[keys]]\nkey = "a"\nrole = "secret"', "unknown role"),
        ('[[keys]]\nkey = "secret"\nrole = "metrics"\nmodels = ["*"]', "only reads metrics"),
        ('[[keys]]\nkey = "secret"\nmodels = []\n' * 2, "Entry 2 .* repeats"),
        ('[[keys]]\nkey = "secret-admin"\nmodels = []', "repeats"),
    ],
)
def test_a_faulty_keys_file_is_refused_without_quoting_it(tmp_path, text, message):
    (tmp_path / "keys.toml").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message) as caught:
        Keys(["secret-admin"], str(tmp_path / "keys.toml"))
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")
