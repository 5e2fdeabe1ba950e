"""A model's tensors as its files hold them."""

from safetensors import safe_open
from torch import Tensor

from vllm_lora.model_loader.files import ModelFiles, StoredTensor, version_of

# Older checkpoints store rotary frequencies and causal masks, which follow from the config.
DERIVED_TENSORS = (".inv_freq", ".attn.bias", ".attn.masked_bias")
_FLOAT_TYPES = "F64", "F32", "F16", "BF16"


class Checkpoint:
    """Reads tensors from a model's safetensors files, whose names may lack `backbone`."""

    def __init__(self, files: ModelFiles, backbone: str) -> None:
        self.files, self._backbone = files, backbone
        self._names_read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self.files.tensors

    def unread(self) -> list[str]:
        names = self.files.tensors.keys() - self._names_read
        return sorted(name for name in names if not name.endswith(DERIVED_TENSORS))

    def check(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Check a tensor's presence, type and shape, from the file's header alone."""
        name, error = self._stored_name(name), self.files.error
        if name not in self.files.tensors:
            raise error(f"the checkpoint has no tensor {name}")
        stored = self.files.tensors[name]
        if stored.dtype not in _FLOAT_TYPES:
            raise error(f"{name} is of type {stored.dtype}; quantised weights are not supported")
        if stored.shape != shape:
            raise error(f"{name} has shape {stored.shape}, but config.json implies {shape}")
        return stored

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Check and read a tensor. The result may be a view of the file."""
        stored, name = self.check(name, shape), self._stored_name(name)
        if version_of(stored.path) != stored.version:
            cause = f"{stored.path.name} has changed since the engine started. Restart it"
            raise self.files.error(cause)
        self._names_read.add(name)
        # Opened for each tensor, so that the file's pages leave resident memory as we go.
        with safe_open(stored.path, "pt") as file:
            return file.get_tensor(name)

    def _stored_name(self, name: str) -> str:
        bare = name.removeprefix(self._backbone)
        return bare if name not in self.files.tensors and bare in self.files.tensors else name
