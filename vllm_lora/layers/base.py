"""The base class of layers that hold weights, and the source that they load them from."""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor, nn

from vllm_lora.layers.shard import WHOLE, Shard


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def matrix(
        self, name: str, rows: int, columns: int, shard: Shard = WHOLE, is_transposed: bool = False
    ) -> Tensor:
        """Read a shard of a matrix, in the serving type. It may be a view of a file: copy it."""

    def vector(self, name: str, size: int) -> Tensor:
        """Read a vector, in fp32 on the device."""


class ModuleSpec(NamedTuple):
    """A module of the checkpoint, as an adapter sees it. One layer may fuse several."""

    layer: str  # The path of the layer that holds it.
    kind: Literal["linear", "embedding", "head", "norm"]
    in_features: int  # For an embedding, its number of rows.
    out_features: int
    has_bias: bool = False
    first_output: int = 0
    is_transposed: bool = False  # Its weight is stored as [in, out].
    weight_offset: float = 0  # What a norm adds to its stored weight.

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.kind == "norm":
            return (self.out_features,)
        shape = self.out_features, self.in_features
        return shape[::-1] if self.is_transposed else shape


class Layer(nn.Module):
    """A layer with weights. It is built with shapes only, and `load` fills it. Its place in the
    module tree is its name in the checkpoint."""

    path: str  # Set when the model loads,
    number: int  # as is its place among the model's layers.
    shard: Shard = WHOLE  # What this rank holds. `module_specs` always describes the whole.

    def module_specs(self, path: str) -> dict[str, ModuleSpec]:
        """The checkpoint's modules that this layer, found at `path`, stands for."""
        raise NotImplementedError
