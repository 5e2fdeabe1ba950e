"""A draft model changes how many tokens a step gives, and never which."""

import pytest
import torch

from tests.support import Oracle, random_prompts, save_model
from tests.support.families import rewrite_weights, save_family
from tests_neuron.support import check_tokens, check_traffic, start, unscored
from vllm_lora import SamplingParams


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """Close enough to the model that some of its drafts are right."""
    folder = save_model(tmp_path_factory.mktemp("draft"))
    rewrite_weights(folder, lambda w: {k: v + 0.01 * torch.randn_like(v) for k, v in w.items()})
    return folder


def speculating(model, draft, count=4, **settings):
    config = {"model": draft, "num_speculative_tokens": count}
    return start(model, speculative_config=config, **settings)


@pytest.mark.parametrize("version", ["0.7.0", "0.9.0"])
@pytest.mark.parametrize("count", [1, 4])
def test_output_is_the_models_own(built, nxdi, model, draft, oracle, version, count):
    nxdi.__version__ = version
    llm = speculating(model, draft, count)
    check_traffic(llm, oracle, [])
    built[0].calls.clear()
    llm.generate(random_prompts([5]), unscored(40))
    positions = torch.cat([call["position_ids"][0] for call in built[0].calls[1:]])
    assert {1, 2} <= set(positions.diff().tolist()), "every draft was right, or none"


def test_an_accepted_token_0_is_not_taken_for_filler(nxdi, tmp_path):
    nxdi.__version__, model = "0.7.0", save_model(tmp_path)
    rewrite_weights(model, lambda w: w | {"lm_head.weight": torch.zeros(333, 72)})
    [output] = speculating(model, model).generate("a", unscored(9))
    assert output.outputs[0].token_ids == [0] * 9


def test_stops_and_limits_inside_an_accepted_run(nxdi, model, oracle):
    llm, [prompt] = speculating(model, model, max_model_len=128), random_prompts([5])
    [whole] = llm.generate([prompt], unscored(None))
    check_tokens(oracle, [whole], [None])
    tokens = whole.outputs[0].token_ids
    assert len(tokens) == 123
    for count in range(1, 7):
        cut, stopped = llm.generate(
            [prompt] * 2, [unscored(count), unscored(20, stop_token_ids=[tokens[count]])]
        )
        assert cut.outputs[0].token_ids == tokens[:count]
        assert stopped.outputs[0].token_ids == tokens[: tokens.index(tokens[count]) + 1]


def test_separate_arguments_and_a_draft_of_another_family(nxdi, model, tmp_path):
    qwen = save_family("qwen3", tmp_path / "qwen", use_sliding_window=False)
    overrides = {"enable_fused_speculation": True}
    for target, draft in (model, qwen), (qwen, model):
        llm = start(target, [], overrides, spec_model=draft, spec_tokens=3)
        check_traffic(llm, Oracle(target), [])


def test_a_later_engine_need_not_speculate(nxdi, model, adapters, oracle):
    speculating(model, model)
    check_traffic(start(model, adapters), oracle, adapters)


@pytest.mark.parametrize("overrides", [None, {"output_logits": True}])
def test_only_greedy_requests_are_served(nxdi, model, draft, oracle, overrides):
    llm = speculating(model, draft, overrides=overrides)
    for name, params in {
        "temperature": SamplingParams(),
        "repetition_penalty": unscored(repetition_penalty=2),
    }.items():
        with pytest.raises(ValueError, match=f"request's {name}.*Speculative decoding is greedy"):
            llm.generate("a", params)
    check_tokens(oracle, llm.generate("the fox", SamplingParams(top_k=1)), [None])


def test_drafts_that_cannot_work(built, model, draft, tmp_path):
    with pytest.raises(ValueError, match="vocab_size must be the model's 333"):
        speculating(model, save_model(tmp_path / "small", vocab_size=320))
    with pytest.raises(ValueError, match="different from every prefill bucket"):
        speculating(model, draft, overrides={"context_encoding_buckets": [4, 64]})
    with pytest.raises(ValueError, match="max_model_len must be at most 60"):
        speculating(model, draft, overrides={"seq_len": 64})
    with pytest.raises(ValueError, match="sliding_window"):
        speculating(model, save_family("mistral", tmp_path / "windowed"))
    assert not built
