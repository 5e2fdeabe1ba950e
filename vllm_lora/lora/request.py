"""How a request names its adapter."""

import os
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

from vllm_lora import checks


@dataclass(eq=False)
class LoRARequest:
    """A request's choice of adapter. The files at `lora_path` decide which one runs: the name and
    id are labels, unless the engine has preregistered the name."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False  # Read the files again even if they look unchanged.
    _: KW_ONLY
    lora_scale: float = 1.0  # The adapter's strength, as if its lora_alpha were multiplied by it.
    tensorizer_config_dict: InitVar[dict[str, Any] | None] = None
    is_3d_lora_weight: InitVar[bool] = False

    def __post_init__(
        self, tensorizer_config_dict: dict[str, Any] | None, is_3d_lora_weight: bool
    ) -> None:
        if tensorizer_config_dict:
            checks.unsupported("tensorizer_config_dict")
        if is_3d_lora_weight:
            checks.unsupported("is_3d_lora_weight")
        self.lora_int_id = checks.integer("lora_int_id", self.lora_int_id)
        self.lora_scale = checks.number("lora_scale", self.lora_scale)
        if not isinstance(self.load_inplace, bool):
            checks.invalid("load_inplace", self.load_inplace, "True or False")
        path = self.lora_path
        if not path or not isinstance(path, str | os.PathLike):
            wanted = "the adapter's folder, Hub id or address, or ' ' if its name is preregistered"
            checks.invalid("lora_path", path, wanted)
        self.lora_path = os.fspath(path)

    adapter_id = property(lambda self: self.lora_int_id)
    name = property(lambda self: self.lora_name)
    path = property(lambda self: self.lora_path)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LoRARequest):
            return NotImplemented
        return (self.lora_name, self.lora_int_id) == (other.lora_name, other.lora_int_id)

    def __hash__(self) -> int:
        return hash((self.lora_name, self.lora_int_id))


@dataclass(eq=False, kw_only=True)
class LocatedRequest(LoRARequest):
    """A request whose `AdapterFiles` have been found already. Its path only serves errors."""

    files: Any
