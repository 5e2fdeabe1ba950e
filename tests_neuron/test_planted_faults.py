"""Mistakes that the real SDK would take in silence, made on the way into the stand-in.

They show that the stand-in goes wrong where the SDK would, and that `check_traffic` notices.
"""

import pytest

from tests_neuron.support import check_traffic, start


def unsorted_decode(forward, sdk_model, **call):
    output = forward(sdk_model, **{k: v if v is None else v.flip(0) for k, v in call.items()})
    output.logits = output.logits.flip(0)
    return output


def base_row_as_adapter_0(forward, sdk_model, adapter_ids, **call):
    num_adapters = len(sdk_model.neuron_config.lora_config.lora_ckpt_paths)
    return forward(sdk_model, adapter_ids=adapter_ids % num_adapters, **call)


def narrow_one_token_prompt(forward, sdk_model, input_ids, position_ids, **call):
    if not position_ids.any():
        input_ids, position_ids = input_ids[:, :2], position_ids[:, :2]
    return forward(sdk_model, input_ids=input_ids, position_ids=position_ids, **call)


@pytest.mark.parametrize("fault", [unsorted_decode, base_row_as_adapter_0, narrow_one_token_prompt])
def test_a_wrong_call_changes_the_tokens(built, monkeypatch, model, adapters, oracle, fault):
    llm = start(model, adapters)
    forward = type(built[0]).forward
    monkeypatch.setattr(type(built[0]), "forward", lambda own, **call: fault(forward, own, **call))
    with pytest.raises(AssertionError, match="not PEFT's tokens"):
        check_traffic(llm, oracle, adapters)


def test_a_lora_buffer_of_one_row_changes_the_tokens(nxdi, monkeypatch, model, adapters, oracle):
    from neuronx_distributed_inference.modules.lora_serving import LoraServingConfig

    init = LoraServingConfig.__init__
    monkeypatch.setattr(
        LoraServingConfig, "__init__", lambda own, batch_size, **rest: init(own, **rest)
    )
    with pytest.raises(AssertionError, match="not PEFT's tokens"):
        check_traffic(start(model, adapters), oracle, adapters)


def test_a_lora_config_under_an_unknown_keyword_is_an_error(nxdi, monkeypatch, model, adapters):
    from neuronx_distributed_inference.models.config import NeuronConfig

    init = NeuronConfig.__init__

    def renamed(config, lora_config, **rest):
        init(config, lora_serving_config=lora_config, **rest)

    monkeypatch.setattr(NeuronConfig, "__init__", renamed)
    with pytest.raises(RuntimeError, match="did not take"):
        start(model, adapters)
