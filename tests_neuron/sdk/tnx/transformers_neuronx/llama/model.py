from transformers_neuronx.base import NeuronModelBase

from tests_neuron.sdk.decoder import Architecture, require, rope_type


class LlamaForSampling(NeuronModelBase):
    @staticmethod
    def _read_architecture(config):
        scaling = getattr(config, "rope_scaling", None)
        require(rope_type(scaling) in ("default", "llama3"), f"no rope scaling like {scaling}")
        return Architecture.of(config, hidden_act="silu", rope_scaling=scaling)
