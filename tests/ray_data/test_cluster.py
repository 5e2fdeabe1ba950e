"""Whole jobs, on a real Ray of two CPUs."""

import ipaddress
import os
from collections import Counter
from contextlib import suppress
from unittest import mock

import psutil
import pytest

from benchmarks.local_ray import local_ray
from tests.ray_data.expected import GREEDY, check_against_peft
from tests.support.object_store import ObjectStore
from vllm_lora.ray_data import build_llm_processor, build_processor, vLLMEngineProcessorConfig

pytestmark = pytest.mark.slow

ERROR = "__inference_error__"


@pytest.fixture(scope="module")
def store():
    with ObjectStore() as store, mock.patch.dict(os.environ, store.env):
        yield store


@pytest.fixture(scope="module")
def ray(store):
    with local_ray(num_cpus=2, num_gpus=0, resources={"neuron_cores": 0}) as ray:
        yield ray


def children():
    return psutil.Process().children(recursive=True)


def engines():
    found = []
    for child in children():
        with suppress(psutil.Error):  # Ray's other workers come and go.
            found += [child] * ("LoraEngineActor" in " ".join(child.cmdline()))
    return found


def test_two_engines_share_downloads_and_survive_a_kill(
    ray, store, model, adapters, oracle, tmp_path
):
    by_name = {model: None} | {adapter.name: adapter for adapter in adapters}
    for adapter in adapters:
        root = store.upload(adapter.path, f"adapters/{adapter.name}").rpartition("/")[0]
    store.put("adapters/rank3/optimizer.pt", b"not the adapter's")
    names, params, killed = list(by_name), GREEDY, []

    def kill_an_engine_once(key):  # It has rows in hand, since they wait for this download.
        if key == "adapters/late/adapter_config.json" and not killed:
            both = engines()
            killed.append((len(both), max(both, key=is_downloading)))
            killed[0][1].kill()

    def is_downloading(engine):
        return any(file.path.startswith(str(tmp_path)) for file in engine.open_files())

    store.upload(adapters[0].path, "adapters/late")
    by_name["late"], store.before_download = adapters[0], kill_an_engine_once
    config = vLLMEngineProcessorConfig(
        model=model,
        engine_kwargs={"enable_lora": True, "max_lora_rank": 64, "download_dir": str(tmp_path)},
        dynamic_lora_loading_path=root,
        batch_size=4,
        max_concurrent_batches=2,
        concurrency=2,
    )
    processor = build_llm_processor(
        config,
        preprocess=lambda row: {
            "model": "late" if row["id"] == 150 else names[row["id"] % 4],
            "messages": [{"role": "user", "content": f"the fox {row['id'] % 7}"}],
            "sampling_params": params | {"detokenize": False},
        },
    )
    answers = processor(ray.data.range(200)).take_all()

    [(num_engines, victim)] = killed
    assert num_engines == 2
    assert not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE
    assert sorted(row["id"] for row in answers) == list(range(200))
    check_against_peft(oracle, answers, [by_name[row["model"]] for row in answers])
    assert all(row["generated_text"] for row in answers)
    assert Counter(key for key in store.downloads if "/late/" not in key) == {
        f"adapters/{adapter.name}/{file}": 1
        for adapter in adapters
        for file in ("adapter_config.json", "adapter_model.safetensors")
    }


def test_bad_rows_pass_through_a_chain_of_processors(ray, model, adapters, oracle, tmp_path):
    given = [
        {"id": 0, "model": adapters[0].path, "text": "the fox", ERROR: ""},
        {"id": 1, "model": str(tmp_path / "absent"), "text": "the fox"},
        {"id": 2, "model": None, "text": "a b c " * 200},
        {"id": 3, "model": None, "text": "the dog", ERROR: "ValueError: of an earlier job"},
    ]
    config = vLLMEngineProcessorConfig(
        model_source=model,
        engine_kwargs={"enable_lora": True},
        chat_template_stage=False,
        should_continue_on_error=True,
        placement_group_config={"bundles": [{"CPU": 2}]},  # All that the cluster has.
    )
    params = GREEDY
    first = build_processor(
        config,
        lambda row: {"prompt": row["text"], "sampling_params": params, ERROR: ""},
        lambda row: {"id": row["id"], "model": row["model"], "first": row["generated_text"]},
    )
    second = build_processor(
        config, lambda row: {"prompt": f"and {row['first']}", "sampling_params": params}
    )
    answers = second(first(ray.data.from_items(given))).take_all()
    good, absent, long, base = sorted(answers, key=lambda row: row["id"])

    check_against_peft(oracle, [good, base], [adapters[0], None])
    assert good["prompt"] == f"and {good['first']}"
    assert good[ERROR] == base[ERROR] == ""
    assert absent[ERROR].startswith("LoRAAdapterNotFoundError: Cannot load adapter")
    assert "prompt is too long" in long[ERROR]
    assert (long["text"], long["request_id"], long["generated_text"]) == (given[2]["text"], -1, "")


def test_a_bad_row_fails_the_job_with_its_cause(ray, model, tmp_path):
    row = {"model": str(tmp_path / "absent"), "prompt": "a", "sampling_params": GREEDY}
    config = vLLMEngineProcessorConfig(
        model=model, engine_kwargs={"enable_lora": True}, apply_chat_template=False
    )

    class UsersOwnStage:  # Its actor holds one of the two CPUs.
        def __call__(self, row):
            return row

    dataset = ray.data.from_items([row]).map(
        UsersOwnStage, compute=ray.data.ActorPoolStrategy(size=1)
    )
    with pytest.raises(Exception, match=r"Cannot load adapter .*absent.* was not found"):
        build_processor(config)(dataset).materialize()


def test_the_cluster_listens_on_loopback_only(ray):
    addresses = [
        ipaddress.ip_address(socket.laddr.ip)
        for socket in psutil.net_connections("tcp")
        if socket.status == "LISTEN" and socket.pid in {child.pid for child in children()}
    ]
    assert addresses
    assert [a for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback] == []
