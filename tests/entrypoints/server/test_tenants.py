"""Keys side by side: their shares, their own limits, their file and their metrics."""

import logging
import os
import random

import openai
import pytest

from tests.support.brakes import Brake, held_steps, wait_until
from tests.support.internals import num_queued_calls
from tests.support.serving import JSON, check_error, lora_flags, on_a_thread, receive
from vllm_lora.core import tenants
from vllm_lora.entrypoints.server import launcher
from vllm_lora.entrypoints.server.auth import Keys
from vllm_lora.entrypoints.server.limits import SharedRoom
from vllm_lora.entrypoints.server.rates import Rate

ROUTE = "/v1/completions"
SHORT = {"model": "rank16", "prompt": "the fox", "max_tokens": 8, "temperature": 0}
FLOOD = {"model": "rank3", "prompt": "a", "max_tokens": 200, "ignore_eos": True}
KEYS = """keys = [
    {name = "flood", key = "sk-flood", models = "*"},
    {name = 'Light "Ltd"', key = "sk-light", models = "*"},
    {name = "urgent", key = "sk-urgent", models = "*", global_priority = true},
    {name = "two", key = "sk-two", models = "*", max_concurrent_sequences = 2},
    {name = "rare", key = "sk-rare", models = "*", requests_per_minute = 2},
    {name = "terse", key = "sk-terse", models = "*", tokens_per_minute = 6e1},
    {name = "copy of sk-careless", key = "sk-careless", models = "*"},
    {name = "prometheus", key = "sk-metrics", role = "metrics"},
]"""


@pytest.fixture(scope="module")
def admin(model, adapters, tmp_path_factory):
    (path := tmp_path_factory.mktemp("tenants") / "keys.toml").write_text(KEYS)
    flags = "--api-key=sk-admin", f"--api-keys-file={path}", "--scheduling-policy=priority"
    with on_a_thread(model, *lora_flags(adapters), *flags, key="sk-admin") as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def no_hold_outlasts_a_test(monkeypatch):
    monkeypatch.setattr(tenants, "HOLD_SECONDS", 0)


def steps_beside(server, flooder, light, flood):
    """The light tenant's text, and the adapters of each step's rows from its arrival to its end."""
    seen = []
    with held_steps(server.engine, seen.append) as steps:
        flooding = flooder.send(ROUTE, flood)
        steps.allow(3)
        asking, begin = light.send(ROUTE, SHORT), len(seen)
        wait_until(lambda: num_queued_calls(server.engine))
        steps.allow(1 + 8)
        text = receive(asking).json["choices"][0]["text"]
        sequences = [server.metric(f"num_sequences_{state}") for state in ("running", "waiting")]
        flooding.close()
    server.wait_until_idle()
    assert sum(sequences) == flood["n"] and len(seen[begin - 1].sequences) == 256
    return text, [len(step.sequences) for step in seen[begin : begin + 8]]


@pytest.mark.parametrize("n", [256, 2048])
def test_beside_another_keys_flood_eight_tokens_take_eight_short_steps(admin, peft, adapters, n):
    flooder, light = admin.with_key("sk-flood"), admin.with_key("sk-light")
    flood = FLOOD | {"model": "rank16", "n": n, "priority": -100}
    assert steps_beside(admin, flooder, light, flood) == (peft(adapters[1]), [8] * 8)


def test_without_keys_adapters_share(server, peft, adapters):
    assert steps_beside(server, server, server, FLOOD | {"n": 2048}) == (peft(adapters[1]), [8] * 8)


def test_a_keys_priority_passes_other_keys_only_if_the_file_allows(admin):
    seen = []
    with held_steps(admin.engine, seen.append) as steps:
        connections = [admin.with_key("sk-light").send(ROUTE, FLOOD)]
        steps.wait()
        for count, key in enumerate(["sk-flood", "sk-urgent"], 1):
            body = SHORT | {"prompt": [5] * (2 + count), "priority": -1}
            connections.append(admin.with_key(key).send(ROUTE, body))
            wait_until(lambda: num_queued_calls(admin.engine) == count)  # noqa: B023
        steps.allow()
        assert [row.stop - row.start for row in seen[-1].sequences] == [4, 1, 3]
    assert [receive(connection).status for connection in connections] == [200] * 3


def test_a_flood_fills_the_queue_for_itself_alone(admin):
    flooder = admin.with_key("sk-flood")
    with Brake(admin.engine, "process_input", lambda _, __, params, *___: params.n > 1) as checks:
        flooding = flooder.send(ROUTE, FLOOD | {"n": 2048})
        checks.wait()
        check_error(flooder.call(ROUTE, SHORT), 429, "queue of 2048")
        assert admin.with_key("sk-light").call(ROUTE, SHORT).status == 200
        check_error(admin.call(ROUTE, FLOOD | {"n": 1025}), 429, "its share")
        flooding.close()
    admin.wait_until_idle()


def test_work_of_clients_that_have_left_holds_no_other_keys_thread_and_stops(admin):
    def is_floods(_, __, params, *___):
        return bool(params.bad_words)

    body = FLOOD | {"prompt": ["a"] * 50, "bad_words": ["b"]}
    with Brake(admin.engine, "process_input", is_floods) as checks:
        connections = [admin.with_key("sk-flood").send(ROUTE, body) for _ in range(30)]
        checks.wait(4)
        assert admin.with_key("sk-light").call(ROUTE, SHORT).status == 200
        for connection in connections:
            connection.close()
        wait_until(lambda: not admin.server.server_state.tasks)
        checks._permits.release(1000)
        assert admin.with_key("sk-flood").call(ROUTE, SHORT).status == 200
        assert checks.num_reached == 4


def test_concurrent_sequences(admin):
    two = admin.with_key("sk-two")
    check_error(two.call(ROUTE, FLOOD | {"n": 3}), 400, "max_concurrent_sequences")
    with held_steps(admin.engine) as steps:
        first = two.send(ROUTE, SHORT | {"prompt": ["a", "b"]})
        steps.wait()
        check_error(refused := two.call(ROUTE, SHORT), 429, "max_concurrent_sequences")
        assert refused.getheader("Retry-After") == "1"
    assert receive(first).status == 200
    wait_until(lambda: two.call(ROUTE, SHORT).status == 200)


def test_requests_a_minute(admin):
    rare = admin.with_key("sk-rare")
    assert rare.text("base") == rare.text("base")
    with pytest.raises(openai.RateLimitError, match="requests_per_minute") as caught:
        rare.text("base")
    assert 1 < int(caught.value.response.headers["Retry-After"]) <= 30
    assert admin.metric("key_refusals_total", key_name="rare", reason="requests_per_minute") == 1


def test_tokens_a_minute_count_prompts_and_outputs(admin):
    terse = admin.with_key("sk-terse")
    check_error(terse.call(ROUTE, SHORT | {"prompt": [5] * 61}), 400, "tokens_per_minute")
    assert terse.call(ROUTE, FLOOD | {"prompt": [5] * 40, "max_tokens": 1}).status == 200
    check_error(terse.call(ROUTE, SHORT | {"prompt": [5] * 60}), 429, "tokens_per_minute")
    assert terse.call(ROUTE, FLOOD).status == 200
    check_error(terse.call(ROUTE, SHORT | {"prompt": [5] * 61}), 400, "tokens_per_minute")
    check_error(refused := terse.call(ROUTE, SHORT | {"prompt": [5] * 60}), 429, "tokens_per")
    assert 200 < int(refused.getheader("Retry-After")) <= 41 + 202  # A token a second.


def test_metrics_count_by_key_name_and_adapter_and_show_no_secret(admin):
    light, reader = admin.with_key("sk-light"), admin.with_key("sk-metrics")
    body = FLOOD | {"model": "rank40", "prompt": [[5] * 7, [6] * 3], "n": 2, "max_tokens": 4}
    assert light.call(ROUTE, body).status == admin.with_key("sk-careless").call(ROUTE, body).status
    labels = {"key_name": 'Light "Ltd"', "lora_name": "rank40"}
    names = "requests", "prompt_tokens", "generation_tokens"
    assert [reader.metric(f"key_{name}_total", **labels) for name in names] == [1, 10, 16]
    assert "sk-" not in reader.call("/metrics").text
    for response in reader.call(ROUTE, SHORT), reader.call("/v1/models"), reader.unload("rank3"):
        check_error(response, 403, "/metrics")


def test_each_request_is_logged_with_its_key_and_id_as_text(admin, caplog):
    with caplog.at_level(logging.INFO, "vllm_lora.access"):
        for given in "job-7", "%s\t\x9b2J'":
            admin.with_key("sk-flood").call(
                "/a%0Ab?key=sk-flood", SHORT, JSON | {"X-Request-Id": given}
            )
    lines = [record.getMessage().partition(" - ")[2] for record in caplog.records]
    head = "\"POST /a%0Ab HTTP/1.1\" 404 key='flood' request_id="
    assert lines == [head + "'job-7'", head + '"%s\\t\\x9b2J\'"']


def test_the_server_follows_its_keys_file(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(launcher, "_KEYS_SECONDS", 0.01)
    path, entry = tmp_path / "keys.toml", '[[keys]]\nkey = "{}"\nmodels = ["base"]\n'.format
    path.write_text(entry("sk-old"))
    with on_a_thread(
        model, "--api-key=sk-admin", f"--api-keys-file={path}", key="sk-admin"
    ) as admin:

        def accepted():
            return [
                key
                for key in ("sk-old", "sk-new")
                if admin.with_key(key).call("/version").status == 200
            ]

        path.write_text(entry("sk-new"), "utf-16")
        wait_until(lambda: accepted() == ["sk-new"])
        path.write_text(entry("sk-old") + "sk-secret")
        wait_until(lambda: admin.metric("keys_file_ok") == 0)
        assert accepted() == ["sk-new"] and "last good keys stay" in caplog.text
        assert "sk-" not in caplog.text
        path.write_text("keys = []")
        wait_until(lambda: accepted() == [] and admin.metric("keys_file_ok") == 1)


def test_a_change_is_taken_once_it_is_still_and_keeps_what_a_key_has_used(tmp_path):
    (path := tmp_path / "keys.toml").write_text(KEYS)
    keys = Keys([], str(path))
    before = keys.identify(b"Bearer sk-rare")
    before.requests.use(2)
    path.write_text('keys = [{key = "sk-rare", models = "*"}]')  # Its limit is yet to be written.
    keys.refresh()
    assert keys.identify(b"Bearer sk-rare") is before
    path.write_text('keys = [{key = "sk-rare", models = "a", requests_per_minute = 1}]')
    keys.refresh(at_once=True)
    after = keys.identify(b"Bearer sk-rare")
    assert after.number == before.number and after.requests.seconds_until(1) > 60
    assert not after.may_use("b") and keys.identify(b"Bearer sk-flood") is None
    for breaks in lambda: path.write_text(""), path.unlink:
        breaks()
        keys.refresh(at_once=True)
        assert keys.problem and keys.identify(b"Bearer sk-rare") is after
    path.write_text("keys = []")
    keys.refresh(at_once=True)
    assert keys and keys.identify(b"") is None


def test_a_keys_file_that_is_a_pipe_is_read_once():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as file:
        file.write(KEYS)
        file.close()
        keys = Keys([], f"/dev/fd/{reading}")
        keys.refresh(at_once=True)
    assert keys.problem is None and keys.identify(b"Bearer sk-two").name == "two"


@pytest.mark.parametrize("seed", range(20))
def test_a_rate_gives_its_limit_a_minute_and_an_exact_wait(seed):
    rng, now, used = random.Random(seed), [0.0], 0
    rate = Rate(lambda: now[0])
    rate.set_limit(limit := rng.randint(1, 1000))
    for _ in range(200):
        amount = rng.randint(1, limit)
        now[0] += rate.seconds_until(amount)
        assert rate.seconds_until(amount) < 1e-6
        rate.use(amount)
        used += amount
    assert used == pytest.approx(limit * (1 + now[0] / 60))
    now[0] += 600
    rate.use(limit)
    assert rate.seconds_until(limit) == pytest.approx(60)


@pytest.mark.parametrize("seed", range(20))
def test_shared_room_is_bounded_and_always_has_a_place_for_a_newcomer(seed):
    rng, room, held = random.Random(seed), SharedRoom(60), []
    for _ in range(500):
        tenant, amount = rng.randrange(5), rng.choice([1, 2, 12, 30, 60])
        if held and rng.random() < 0.2:
            tenant, amount = held.pop(rng.randrange(len(held)))
            room.take(tenant, -amount)
        elif room.has_room(tenant, amount):
            room.take(tenant, amount)
            held.append((tenant, amount))
        assert room.has_room("newcomer", 10) and max(room.taken.values(), default=0) <= 60
        assert room.total == sum(amount for _, amount in held) <= 60 + 30 + 20 + 15 + 12 + 60 // 8


def test_a_trickle_keeps_no_large_request_out():
    room = SharedRoom(2048)
    room.take("light", 3)
    assert room.has_room("large", 2048)
    room.take("large", 2048)
    assert room.has_room("light", 1) and not room.has_room("large", 1)
