"""An MLP's nonlinearity."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from vllm_lora import checks
from vllm_lora.layers.batch import Batch
from vllm_lora_kernels.ops import Nonlinearity

_BY_CONFIG_NAME: Mapping[str, Nonlinearity] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Activation(nn.Module):
    """The activation f that the config's `setting` names: f(x) or, if `gated`, f(left half of x)
    times the right half."""

    def __init__(self, config: Any, setting: str, *, gated: bool = False) -> None:
        super().__init__()
        name = checks.choice(setting, getattr(config, setting, None), _BY_CONFIG_NAME)
        self._function, self.is_gated = _BY_CONFIG_NAME[name], gated

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.ops.activate(x, self._function, self.is_gated)
