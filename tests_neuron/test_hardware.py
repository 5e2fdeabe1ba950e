"""The real SDK on a real device, held to PEFT. Each test compiles a small model, in minutes."""

from importlib.util import find_spec

import pytest

from tests.support import Oracle, save_adapter, save_model
from tests.support.features import EMBED, HEAD, on
from tests_neuron.support import DEVICE, check_traffic, start
from vllm_lora_neuron.platform import has_device

pytestmark = [
    pytest.mark.neuron_hardware,
    pytest.mark.slow,
    pytest.mark.skipif(not has_device(), reason="needs a Neuron device"),
    pytest.mark.skipif(
        find_spec("neuronx_distributed_inference") is None, reason="needs the Neuron SDK"
    ),
]
SIZES = {  # Round ones, as the compiler meets in real models.
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "initializer_range": 0.08,
}


@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        pytest.param([{}], DEVICE, id="one adapter"),
        pytest.param([{}, on("v_proj")], None, id="several adapters"),
        pytest.param([{}, on(EMBED, HEAD, vocab_size=1025)], None, id="with tables"),
    ],
)
def test_adapters_on_a_device(tmp_path, settings, overrides):
    model = save_model(tmp_path / "model", **SIZES)
    adapters = [
        save_adapter(model, tmp_path / str(seed), seed, r=8 << seed, **own)
        for seed, own in enumerate(settings)
    ]
    llm = start(model, adapters, overrides, tensor_parallel_size=2, max_model_len=128)
    check_traffic(llm, Oracle(model), adapters, scored=overrides != DEVICE)
