from neuronx_distributed_inference.models.config import InferenceConfig
from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM, NeuronBaseModel

from tests_neuron.sdk.decoder import ATTENTION, MLP, Architecture


class LlamaInferenceConfig(InferenceConfig):
    pass


class NeuronLlamaModel(NeuronBaseModel):
    @staticmethod
    def architecture(config):
        biased = ATTENTION if getattr(config, "attention_bias", False) else ()
        return Architecture.of(
            config,
            head_dim=getattr(config, "head_dim", config.hidden_size // config.num_attention_heads),
            rope_scaling=getattr(config, "rope_scaling", None),
            window=getattr(config, "sliding_window", None),
            biased=biased + (MLP if getattr(config, "mlp_bias", False) else ()),
        )


class NeuronLlamaForCausalLM(NeuronBaseForCausalLM):
    _model_cls, _config_cls = NeuronLlamaModel, LlamaInferenceConfig
