import time

import pytest

from tests.support.brakes import held_steps, wait_until
from tests.support.internals import num_queued_calls
from tests.support.serving import lora_flags, on_a_thread, receive
from vllm_lora.entrypoints.server import metrics

ROUTE = "/v1/completions"
REQUEST = {"prompt": list(range(5, 45)), "max_tokens": 6, "ignore_eos": True}


def test_counts_are_those_of_the_traffic(model, adapters):
    flags = *lora_flags(adapters[:1]), "--lora-dir", f"{adapters[0].path}/.."
    with on_a_thread(model, *flags) as server:
        for fields in {}, {"stream": True}, {"model": "rank3", "n": 2}, *[{"model": "rank16"}] * 2:
            assert server.call(ROUTE, REQUEST | fields).status == 200
        server.wait_until_idle()
        for name, expected in {
            "prompt_tokens_total": 5 * 40,
            "generation_tokens_total": 6 * 6,
            "prefix_cache_queries_total": 5 * 40,
            "prefix_cache_hits_total": 2 * 32,
            "request_success_total": 6,
            "num_preemptions_total": 0,
            "time_to_first_token_seconds_count": 5,
            "e2e_request_latency_seconds_count": 5,
            "request_params_n_sum": 6,
            "request_prompt_tokens_sum": 5 * 40,
            "request_generation_tokens_sum": 6 * 6,
            "iteration_tokens_total_sum": 3 * 40 + 2 * 8 + 6 * 5 + 1,  # A fork repeats a token.
            "lora_cache_queries_total": 3,
            "lora_cache_hits_total": 2,
            "lora_load_time_seconds_count": 1,
        }.items():
            assert server.metric(name, model_name="base", engine="0") == expected, name
        assert server.metric("lora_generation_tokens_total", lora_name="rank3") == 12
        assert server.metric("lora_prompt_tokens_total", lora_name="rank16") == 80
        parts = [server.metric(f"request_{p}_time_seconds_sum") for p in ("queue", "prefill")]
        decode = server.metric("request_decode_time_seconds_sum")
        assert server.metric("time_to_first_token_seconds_sum") == pytest.approx(sum(parts))
        assert server.metric("inter_token_latency_seconds_sum") == pytest.approx(decode)
        assert server.metric("e2e_request_latency_seconds_sum") == pytest.approx(
            sum(parts) + decode
        )


def test_the_adapters_in_use_now_even_during_a_step(model, adapters):
    odd = 'a,"b\\'
    with on_a_thread(model, *lora_flags(adapters), "--max-loras=1") as server:
        server.load(odd, adapters[1].path)
        with held_steps(server.engine) as steps:
            connections = [server.send(ROUTE, REQUEST | {"model": "rank3"})]
            steps.wait()
            connections += [server.send(ROUTE, REQUEST | {"model": n}) for n in (odd, "rank40")]
            wait_until(lambda: num_queued_calls(server.engine) == 2)
            steps.allow()
            [info] = [s for s in server.samples() if s.name == "vllm:lora_requests_info"]
            assert info.labels == {
                "max_lora": "1",
                "running_lora_adapters": "rank3",
                "waiting_lora_adapters": 'a%2C"b\\,rank40',
            }
            assert info.value == pytest.approx(time.time(), abs=600)
            assert [server.metric(f"num_requests_{s}") for s in ("running", "waiting")] == [1, 2]
            num_blocks = server.engine.capacity.num_blocks
            assert server.metric("kv_cache_usage_perc") == pytest.approx(3 / num_blocks)
        assert [receive(connection).status for connection in connections] == [200] * 3
        assert server.metric("lora_generation_tokens_total", lora_name=odd) == 6


def test_adapter_labels_are_bounded(model, adapters, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_ADAPTER_LABELS", 1)
    with on_a_thread(model, *lora_flags(adapters)) as server:
        for name in "rank3", "rank16", "rank40", "rank3", "missing":
            server.call(ROUTE, REQUEST | {"model": name})
        found = [s for s in server.samples() if s.name == "vllm:lora_generation_tokens_total"]
        assert {s.labels["lora_name"]: s.value for s in found} == {"rank3": 12, "(others)": 12}


def test_speculation(model):
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'
    with on_a_thread(model, "--speculative-config", config) as server:
        body = {"prompt": [7] * 10, "allowed_token_ids": [7], "max_tokens": 9, "temperature": 0}
        assert server.call(ROUTE, body).json["usage"]["completion_tokens"] == 9
        names = "drafts", "draft_tokens", "accepted_tokens"
        assert [server.metric(f"spec_decode_num_{name}_total") for name in names] == [2, 6, 6]
        assert "lora_requests_info" not in server.call("/metrics").text
