"""The registry of model classes. Each is imported only when it is chosen."""

import logging
import re
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points

from vllm_lora import checks
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.models.causal_lm import CausalLM

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "vllm_lora.models"
# Each architecture's model_type, which is also the name of its module here.
_BUILT_IN = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "PhiForCausalLM": "phi",
    "Phi3ForCausalLM": "phi3",
    "Gemma2ForCausalLM": "gemma2",
    "GPT2LMHeadModel": "gpt2",
}
_OLDER_TYPES = {"phi-msft": "phi", "mixformer-sequential": "phi"}  # Phi says why it refuses them.
# GPT-2's head is its embedding, so a checkpoint saved without the head lacks nothing.
_GENERATES = re.compile(r".*(ForCausalLM|LMHeadModel)|GPT2Model")

_registered: dict[str, type[CausalLM] | str] = {}


def register_model(architecture: str, model_class: type[CausalLM] | str) -> None:
    """Serve checkpoints whose config.json has `architecture` in `architectures`, or as its
    `model_type`, with this `CausalLM` subclass. A "module:Class" string is imported at first use.
    It replaces any class that had the name, in engines started from now on."""
    checks.text("architecture", architecture)
    is_path = isinstance(model_class, str) and re.fullmatch(r"[\w.]+:[\w.]+", model_class)
    if not (is_path or _is_model(model_class)):
        checks.invalid("model_class", model_class, "a CausalLM subclass or a 'module:Class' string")
    _registered[architecture] = model_class


def find(architectures: Sequence[str], model_type: str) -> type[CausalLM] | None:
    """The class that serves a checkpoint: an added one, by architecture and then by type. Otherwise
    the type decides, as in transformers: some checkpoints name a relative's architecture."""
    added = _added()
    for name in architectures:
        if name in added:
            return _load(added[name])
    if architectures and not _GENERATES.fullmatch(architectures[0]):
        return None
    if model_type in added:
        return _load(added[model_type])
    for name, own_type in _BUILT_IN.items():
        if own_type == _OLDER_TYPES.get(model_type, model_type):
            return _load(added.get(name, f"{__package__}.{own_type}:{name}"))
    return None


def model_type_of(architectures: Sequence[str], given: str) -> str:
    """Replace an unknown `model_type` with that of a built-in architecture, if one is named."""
    own_types = (_BUILT_IN[name] for name in architectures if name in _BUILT_IN)
    return given if given in _OLDER_TYPES or given in _added() else next(own_types, given)


def supported() -> str:
    return ", ".join({**_BUILT_IN, **_added()})


def _added() -> dict[str, type[CausalLM] | str]:
    installed: dict[str, type[CausalLM] | str] = {}
    for plugin in entry_points(group=ENTRY_POINT_GROUP):
        if plugin.name in (*_BUILT_IN, *_BUILT_IN.values(), *installed):
            logger.warning("Ignoring model %s: the name %r is taken.", plugin.value, plugin.name)
        else:
            installed[plugin.name] = plugin.value
    return installed | _registered


def _load(target: type[CausalLM] | str) -> type[CausalLM]:
    if not isinstance(target, str):
        return target
    try:
        loaded = EntryPoint("model", target, ENTRY_POINT_GROUP).load()
    except Exception as error:  # A plug-in's import can raise anything.
        message = f"The model class {target} failed to load ({type(error).__name__}: {error})."
        raise VLLMValidationError(message, parameter="model") from error
    if not _is_model(loaded):
        checks.invalid(target, loaded, "a CausalLM subclass")
    return loaded


def _is_model(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, CausalLM)
