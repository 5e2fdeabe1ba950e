from neuronx_distributed_inference import _is_before
from neuronx_distributed_inference.models.config import InferenceConfig, NeuronConfig
from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM, NeuronBaseModel

from tests_neuron.sdk.decoder import ATTENTION, MLP, Architecture


class Qwen3NeuronConfig(NeuronConfig):
    pass


class Qwen3InferenceConfig(InferenceConfig):
    _neuron_config_cls = Qwen3NeuronConfig


class NeuronQwen3Model(NeuronBaseModel):
    @staticmethod
    def architecture(config):
        return Architecture.of(config, head_dim=config.head_dim, normalises_heads=True)

    @staticmethod
    def modules_without_adapter_ids():
        return ATTENTION + MLP if _is_before(0, 8) else ()


class NeuronQwen3ForCausalLM(NeuronBaseForCausalLM):
    _model_cls, _config_cls = NeuronQwen3Model, Qwen3InferenceConfig
