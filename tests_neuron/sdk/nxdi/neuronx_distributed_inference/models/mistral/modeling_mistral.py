from neuronx_distributed_inference.models.config import InferenceConfig, NeuronConfig
from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM, NeuronBaseModel

from tests_neuron.sdk.decoder import MLP, Architecture


class MistralNeuronConfig(NeuronConfig):
    pass


class MistralInferenceConfig(InferenceConfig):
    _neuron_config_cls = MistralNeuronConfig


class NeuronMistralModel(NeuronBaseModel):
    @staticmethod
    def architecture(config):
        return Architecture.of(config, window=getattr(config, "sliding_window", None))

    @staticmethod
    def modules_without_adapter_ids():
        return MLP


class NeuronMistralForCausalLM(NeuronBaseForCausalLM):
    _model_cls, _config_cls = NeuronMistralModel, MistralInferenceConfig
