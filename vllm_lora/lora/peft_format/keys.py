"""An adapter's tensor keys: the module and role that each names, however it is spelt."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from vllm_lora.layers.base import ModuleSpec
from vllm_lora.model_loader.checkpoint import DERIVED_TENSORS

# Left by torch.compile, FSDP and activation checkpointing, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Left by PEFT and by DistributedDataParallel, any number of times.
_PREFIXES = re.compile(r"(base_model\.model\.|module\.)*")
# PEFT's ways to the module that it wrapped.
_INNER = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
# A raw state dict has the adapter's name in each key.
_NAME = r"(?:\.(?!weight$)(?P<name>[^.]+))?"
# How each role's key ends, as PEFT saves it and as a pattern.
_ENDINGS = {
    "a": ("lora_A.weight", rf"lora_A{_NAME}\.weight"),
    "b": ("lora_B.weight", rf"lora_B{_NAME}\.weight"),
    "lora_bias": ("lora_B.bias", rf"lora_B{_NAME}\.bias"),
    "embedding_a": ("lora_embedding_A", rf"lora_embedding_A{_NAME}"),
    "embedding_b": ("lora_embedding_B", rf"lora_embedding_B{_NAME}"),
    "magnitude": ("lora_magnitude_vector", rf"lora_magnitude_vector{_NAME}(?:\.weight)?"),
    "tokens": ("token_adapter.trainable_tokens_delta", rf"trainable_tokens_delta{_NAME}"),
    "weight": ("weight", "weight"),
    "bias": ("bias", "bias"),
}
_ROLES = {role: re.compile(rf"(?P<module>.+)\.{ends[1]}") for role, ends in _ENDINGS.items()}
_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_OTHER_LIBRARIES = re.compile(r"[._]lora[._](down|up|a|b)\b|(?<!_[AB])\.alpha$")


class Key(NamedTuple):
    spelling: str
    module: str  # As the key has it, without wrappers. It may lack the backbone's prefix.
    role: str  # One of `_ENDINGS`.
    # For a weight or a bias: True for a copy under modules_to_save, False for the base model's own,
    # and None if only the config can tell.
    is_copy: bool | None = None


def parse_keys(
    spellings: Iterable[str], modules: Container[str], known: Mapping[str, Key] = {}
) -> list[Key]:
    """Parse the keys of the tensors that inference uses. `modules` settles ambiguous ones."""
    keys, names = [], set()
    for spelling in spellings:
        if spelling in known:
            keys.append(known[spelling])
        elif not (spelling.endswith(DERIVED_TENSORS) or _TRAINING_ONLY.search(spelling)):
            key, name = _parse(spelling, modules)
            keys.append(key)
            names.add(name)
    if len(names := names - {None}) > 1:
        raise ValueError(
            f"the weights hold several adapters, {sorted(map(str, names))}. Save one of them with "
            "PEFT's save_pretrained"
        )
    return keys


def canonical(module: str, role: str) -> str:
    """The key under which PEFT saves a module's tensor of this role."""
    return f"base_model.model.{module}.{_ENDINGS[role][0]}"


def _parse(spelling: str, modules: Container[str]) -> tuple[Key, str | None]:
    """The key, and the adapter's name if it has one."""
    if _OTHER_LIBRARIES.search(spelling):
        raise ValueError(
            f"tensor {spelling!r} is not in PEFT's format. Convert the adapter with the library "
            "that trained it"
        )
    path = _PREFIXES.sub("", _WRAPPERS.sub("", spelling), count=1)
    path, num_inner = _INNER.subn("", path)
    for role, pattern in _ROLES.items():
        if found := pattern.fullmatch(path):
            outer, is_copy, inner = found["module"].partition(".modules_to_save")
            if not is_copy:
                key = Key(spelling, outer, role, False if num_inner else None)
                return key, found.groupdict().get("name")
            # In a saved container, what follows is a child's name, with or without the adapter's.
            name, dot, child = inner[1:].partition(".")
            if not name or outer + inner in modules:
                return Key(spelling, outer + inner, role, True), None
            return Key(spelling, outer + dot + child, role, True), name
    raise ValueError(f"tensor {spelling!r} is not supported: it is no part of a PEFT LoRA adapter")


class Module(NamedTuple):
    spec: ModuleSpec
    pieces: tuple[str, ...]  # The model's own modules whose outputs, side by side, are this one's.


class Naming:
    """The model's modules by today's names, or by those of an earlier release of it."""

    def __init__(self, modules: dict[str, Module], backbone: str) -> None:
        self.modules, self.backbone = modules, backbone
        self.embedding, self.head = (
            next((name for name, module in modules.items() if module.spec.kind == kind), "")
            for kind in ("embedding", "head")
        )

    def __contains__(self, name: object) -> bool:
        return self.find(str(name)) is not None

    def find(self, name: str) -> str | None:
        """The module's full name. A wrapper can add `model.`, and a bare backbone lacks its own."""
        for spelling in name, self.backbone + name, name.removeprefix("model."):
            if spelling in self.modules:
                return spelling
        return None


class Namings:
    def __init__(
        self,
        specs: Mapping[str, ModuleSpec],
        older_names: Iterable[Mapping[str, tuple[str, ...]]] = (),
        backbone: str = "",
    ) -> None:
        self._all = [
            Naming({name: Module(spec, (name,)) for name, spec in specs.items()}, backbone)
        ]
        for release in older_names:
            older = {}
            for name, pieces in release.items():
                width = sum(specs[piece].out_features for piece in pieces)
                older[name] = Module(specs[pieces[0]]._replace(out_features=width), pieces)
            self._all.append(Naming(older, ""))
        # Nearly every file has only these, and parsing them is a tenth of a small adapter's load.
        usual = parse_keys((canonical(name, role) for name in specs for role in "ab"), self)
        self.usual_keys = {key.spelling: key for key in usual}

    def __contains__(self, name: object) -> bool:
        return any(name in naming for naming in self._all)

    def best_for(self, names: Iterable[str]) -> Naming:
        names = set(names)
        return max(self._all, key=lambda naming: sum(name in naming for name in names))
