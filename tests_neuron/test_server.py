"""The HTTP server on `device="neuron"`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.serving import Texts, check_error, lora_flags, on_a_thread

SMALL = "--max-num-seqs=2", "--max-model-len=64"


def test_preregistered_adapters_are_served_and_stay_fixed(nxdi, model, oracle, adapters):
    modules = [{"name": adapter.name, "path": adapter.path} for adapter in adapters]
    flags = "--enable-lora", "--override-neuron-config", json.dumps({"lora_modules": modules})
    with on_a_thread(model, *flags, *SMALL, device="neuron") as server:
        names, peft = server.names(), Texts(model, oracle)
        assert names == ["base", "rank3", "rank16", "rank40"]
        with ThreadPoolExecutor(8) as pool:
            texts = list(pool.map(server.text, names * 2))
        assert texts == [peft(adapter) for adapter in (None, *adapters)] * 2
        check_error(server.load("new", adapters[0].path), 400, "compiles its adapters")
        check_error(server.unload("rank3"), 400, "compiles its adapters")
        for field, value in ("lora_scale", 0.5), ("prompt_logprobs", 0):
            body = {"model": "rank3", "prompt": "a", field: value}
            check_error(server.call("/v1/completions", body), 400, field)
        assert server.metric("lora_cache_hits_total") == server.metric("lora_cache_queries_total")


def test_lora_dir_is_refused(nxdi, model, adapters, tmp_path):
    flags = *lora_flags(adapters), "--lora-dir", tmp_path, *SMALL
    with pytest.raises(ValueError, match="--lora-dir"), on_a_thread(model, *flags, device="neuron"):
        pass


def test_records_that_cannot_be_honoured_stop_the_start(nxdi, model, adapters, tmp_path):
    flags = *lora_flags(adapters), "--state-dir", tmp_path / "state", *SMALL
    with on_a_thread(model, *flags, device="neuron"):
        assert not list(tmp_path.glob("state/adapters/*"))
    with on_a_thread(model, *flags) as server:
        assert server.unload("rank3").status == 200
    starting = on_a_thread(model, *flags, device="neuron")
    with pytest.raises(ValueError, match=r"--lora-modules only.*--state-dir"), starting:
        pass
