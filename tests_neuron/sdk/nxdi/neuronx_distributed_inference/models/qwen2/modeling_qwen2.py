from neuronx_distributed_inference import _is_before
from neuronx_distributed_inference.models.config import InferenceConfig, NeuronConfig
from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM, NeuronBaseModel

from tests_neuron.sdk.decoder import ATTENTION, MLP, QKV, Architecture


class Qwen2NeuronConfig(NeuronConfig):
    pass


class Qwen2InferenceConfig(InferenceConfig):
    _neuron_config_cls = Qwen2NeuronConfig


class NeuronQwen2Model(NeuronBaseModel):
    @staticmethod
    def architecture(config):
        return Architecture.of(config, biased=QKV)

    @staticmethod
    def modules_without_adapter_ids():
        return ATTENTION + MLP if _is_before(0, 8) else ()


class NeuronQwen2ForCausalLM(NeuronBaseForCausalLM):
    _model_cls, _config_cls = NeuronQwen2Model, Qwen2InferenceConfig
