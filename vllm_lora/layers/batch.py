"""A step as the model sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_lora_kernels.ops import KVCache, Ops, Segment


@dataclass(frozen=True, slots=True)
class Batch:
    """A step's model input: all tokens end to end, with an adapter's rows side by side."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    ops: Ops
    kv_caches: Sequence[KVCache]  # One for each layer.
    attention_plan: Any
    lora_plan: Any
    vector_plan: Any = ()
    overridden: tuple[Segment, ...] = ()  # Those whose adapters do more than plain LoRA.
    # Whether any of those has a `ModelOverrides` field of the same name.
    has_own_vectors: bool = False
    has_own_matrices: bool = False
    replayer: Callable[..., Tensor] | None = None

    def replay(self, blocks: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Call `blocks(*inputs, batch)`, from and to tensors with a row for each token. If it does
        nothing but call layers, a platform may record their kernels once and run those instead."""
        return self.replayer(blocks, inputs, self) if self.replayer else blocks(*inputs, self)


def is_placeholder(value: Any) -> bool:
    """Whether a platform is recording the model. `isinstance` would spoil its recording."""
    return not issubclass(type(value), Tensor)


def in_torch(function: Callable[..., Any], first: Any, *rest: Any, width: int = 0) -> Any:
    """Call a layer's torch code, which returns `width` fp32 columns or changes `first` in place.
    While a platform records the model, `first` is its placeholder, and the call is only noted."""
    if not is_placeholder(first):
        return function(first, *rest)
    return first.recorder.defer(function, (first, *rest), width)
