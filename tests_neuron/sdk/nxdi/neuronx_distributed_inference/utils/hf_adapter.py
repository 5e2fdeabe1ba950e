from neuronx_distributed_inference.models.config import to_torch_dtype
from transformers import AutoConfig

from tests_neuron.sdk.decoder import config_fields, require


def load_pretrained_config(model_path_or_name=None, hf_config=None):
    def load_config(config):
        require((model_path_or_name is None) != (hf_config is None), "give a path or hf_config")
        fields = config_fields(hf_config or AutoConfig.from_pretrained(model_path_or_name))
        dtype = fields.pop("dtype", None) or fields.pop("torch_dtype", None)
        if dtype and not config.neuron_config.overrides_torch_dtype:
            config.neuron_config.torch_dtype = to_torch_dtype(dtype)
        vars(config).update(fields)

    return load_config
