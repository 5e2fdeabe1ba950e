from transformers_neuronx.base import NeuronModelBase

from tests_neuron.sdk.decoder import Architecture


class MistralForSampling(NeuronModelBase):
    @staticmethod
    def _read_architecture(config):
        window = getattr(config, "sliding_window", None)
        return Architecture.of(config, hidden_act="silu", window=window)
