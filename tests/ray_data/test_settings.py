"""What the driver refuses, and what it reserves for each engine."""

import random

import pytest

from vllm_lora.ray_data import build_processor, vLLMEngineProcessorConfig
from vllm_lora.ray_data.placement import place
from vllm_lora.ray_data.plan import make_plan

GPUS, NEURON = {"CPU": 32, "GPU": 4}, {"CPU": 32, "neuron_cores": 12}


def placed(nodes, task_cpus=1, ranks=1, engine_kwargs=(), **fields):
    keywords = dict(engine_kwargs, tensor_parallel_size=ranks)
    config = vLLMEngineProcessorConfig(model="m", engine_kwargs=keywords, **fields)
    engine = make_plan(config, None).engine_args.create_engine_config()
    return place(config, engine, nodes, task_cpus)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bach_size": 1}, "bach_size"),
        ({"batch_size": 0}, "batch_size"),
        ({"model_source": "other"}, "equal to model_source"),
        ({"concurrency": (3, 2)}, "fewest, most"),
        ({"task_type": "embed"}, "task_type='embed' is not supported"),
        ({"has_image": True}, "has_image is not supported"),
        ({"prepare_multimodal_stage": {}}, "prepare_multimodal_stage is not supported"),
        ({"tokenize_stage": {"model_source": "other"}}, "different model_source"),
        ({"placement_group_config": {}}, "either bundles or bundle_per_worker"),
        ({"chat_template": "absent.jinja"}, "chat_template must be"),
        ({"engine_kwargs": {"quantization": "awq"}}, "quantization"),
        ({"engine_kwargs": {"max_num_seqs": 0}}, "max_num_seqs"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(fields, cause, monkeypatch):
    monkeypatch.setattr("vllm_lora.ray_data.processor._import_ray", None)
    with pytest.raises(ValueError, match=cause):
        build_processor(vLLMEngineProcessorConfig(model="m", **fields))


@pytest.mark.parametrize(
    ("nodes", "fields", "expected"),
    [
        ([{"CPU": 2}], {}, ("cpu", 1, 1, 0, 2, {})),
        ([{}, {"CPU": 4}], {}, ("cpu", 1, 1, 2, 4, {})),
        ([{"CPU": 2}], {"concurrency": 2}, ("cpu", 2, 2, 0, 1, {})),
        ([{"CPU": 2}, *[{"CPU": 33}] * 2], {"concurrency": (1, 4)}, ("cpu", 1, 4, 12, 16, {})),
        ([{"CPU": 32}], {"resources_per_bundle": {"CPU": 3}, "ranks": 2}, ("cpu", 1, 1, 6, 6, {})),
        ([GPUS], {"engine_kwargs": {"device": "cpu"}}, ("cpu", 1, 1, 23, 31, {})),
        ([{"CPU": 64}, GPUS], {"concurrency": 3, "ranks": 2}, ("cuda", 2, 3, 2, 2, {"GPU": 2})),
        ([{"CPU": 2}], {"accelerator_type": "L4"}, ("cuda", 1, 1, 1, 1, {"GPU": 1})),
        (
            [GPUS],
            {"placement_group_config": {"bundles": [{"GPU": 0.5, "licence": 0}]}, "concurrency": 9},
            ("cuda", 8, 9, 1, 1, {"GPU": 0.5}),
        ),
        (
            [NEURON],
            {"engine_kwargs": {"override_neuron_config": {"tp_degree": 8}}},
            ("neuron", 1, 1, 1, 1, {"neuron_cores": 8}),
        ),
    ],
)
def test_what_an_engine_reserves(nodes, fields, expected):
    assert placed(nodes, **fields) == expected


def test_tasks_always_have_room():
    rng = random.Random(0)
    for _ in range(100):
        cores, engines = rng.randint(1, 40), rng.randint(1, 12)
        task_cpus, asked = rng.randint(1, min(cores, 3)), rng.randint(0, cores)
        node = {"CPU": cores, "GPU": rng.choice([0, 16])}
        bundle = {"resources_per_bundle": {"CPU": asked}}
        placement = placed([node], task_cpus, concurrency=engines, **bundle)
        assert placement.num_cpus * engines <= cores - task_cpus
        assert placement.num_cpus < 1 or placement.num_cpus == int(placement.num_cpus)
        assert 1 <= placement.num_threads <= cores


def test_a_need_that_no_node_meets_is_named(caplog):
    placed([GPUS], engine_kwargs={"device": "cuda"})
    assert not caplog.records
    placed([{"CPU": 2}], engine_kwargs={"device": "cuda"})
    assert "No node has what an engine needs, {'GPU': 1" in caplog.text
