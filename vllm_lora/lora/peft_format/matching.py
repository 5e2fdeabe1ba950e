"""Check an adapter's tensors, its config and the model against each other."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from vllm_lora.layers.base import ModuleSpec
from vllm_lora.lora.pacing import paced
from vllm_lora.lora.peft_format.checked import Tokens, Update
from vllm_lora.lora.peft_format.keys import Key, Naming, Namings, canonical, parse_keys
from vllm_lora.lora.peft_format.peft_config import PeftConfig
from vllm_lora.lora.peft_format.tensor_file import same_values
from vllm_lora.storage.file_names import CONFIG_FILE

MISMATCH = "the config and the weights do not belong together"
LORA_ROLES = "a", "b", "embedding_a", "embedding_b", "magnitude", "lora_bias"


class Saved(NamedTuple):
    key: str
    tensor: Tensor


class Matcher:
    """Sorts the tensors by module and role. Each is then taken once, and `finish` names any that
    nothing took. `ANY` in a shape stands for the size of the vocabulary, which is settled later."""

    ANY = -1

    def __init__(
        self,
        settings: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        namings: Namings,
        default_targets: tuple[str, ...],
    ) -> None:
        keys = parse_keys(paced(tensors), namings, namings.usual_keys)
        self.naming: Naming = namings.best_for(key.module for key in keys)
        is_bare = any(self.naming.find(k.module) == self.naming.backbone + k.module for k in keys)
        self.config = PeftConfig(settings, default_targets, self.naming.backbone * is_bare)
        self._saved: dict[str, dict[str, Saved]] = defaultdict(dict)
        for key in paced(keys):
            self._file(key, tensors[key.spelling])
        self.vocab_sizes: dict[str, int] = {}  # By the key of the tensor that implies it.
        self.absent_targets: list[str] = []  # Those with no tensors, which stay as they are.

    def has_tensors(self, module: str) -> bool:
        return module in self._saved

    def update(self, module: str, is_targeted: bool, is_copied: bool) -> Update:
        """Build a module's `Update` from its LoRA tensors and any saved copy."""
        update = Update(*self.naming.modules[module])
        if is_targeted and self._is_left_alone(module):
            self.absent_targets.append(module)
        elif is_targeted:
            self._add_lora(module, update)
        spec = self._open_ended(module)
        if self._saved[module].keys() & {"copied_weight", "copied_bias"}:
            is_copied = is_copied or self.config.once_saved(module)
        for role in "weight", "bias":  # A bare key is the copy's if there is one.
            if bare := self._saved[module].pop(role, None):
                self._put(module, f"copied_{role}" if is_copied else f"base_{role}", bare)
        if spec.has_bias:
            update.bias = self.take(module, "base_bias", (spec.out_features,))
        if is_copied:
            update.weight = self.take(module, "copied_weight", spec.weight_shape, is_needed=True)
            if spec.has_bias:
                update.bias = self.take(module, "copied_bias", (spec.out_features,), is_needed=True)
        return update

    def base_weight(self, module: str) -> Tensor | None:
        """Take the tensor that PEFT would write over the base weight. Call it after `update`."""
        return self.take(module, "base_weight", self._open_ended(module).weight_shape)

    def tokens(self, module: str, ids: list[int], is_needed: bool) -> Tokens | None:
        spec = self._open_ended(module)
        if spec.kind == "norm" or (spec.kind == "linear" and spec.is_transposed):
            raise ValueError(f"trainable_token_indices names {module}, which has no token rows")
        count, width = spec.weight_shape
        if count != self.ANY and max(ids) >= count:
            raise ValueError(f"trainable_token_indices has {max(ids)}; {module} has {count} rows")
        rows = self.take(module, "tokens", (len(ids), width), is_needed)
        return None if rows is None else Tokens(ids, rows)

    def take(
        self, module: str, role: str, shape: tuple[int, ...], is_needed: bool = False
    ) -> Tensor | None:
        saved = self._saved[module].pop(role, None)
        if saved is None:
            if is_needed:
                key = canonical(module, role.removeprefix("copied_"))
                raise ValueError(
                    f"{CONFIG_FILE} calls for tensor {key!r}, but it is missing. The adapter is "
                    "incomplete: save it again"
                )
            return None
        actual = tuple(saved.tensor.shape)
        if len(actual) != len(shape) or 0 in actual:
            raise ValueError(
                f"tensor {saved.key!r} has shape {actual}. Was it saved under ZeRO-3 or FSDP "
                "without gathering the shards?"
            )
        if self.ANY in shape:
            size = self.vocab_sizes[saved.key] = actual[shape.index(self.ANY)]
            shape = tuple(size if length == self.ANY else length for length in shape)
        if actual != shape:
            raise ValueError(
                f"tensor {saved.key!r} has shape {actual}, but the model needs {shape}. "
                + self.config.ask_base()
            )
        return saved.tensor

    def finish(self) -> None:
        for module, roles in self._saved.items():
            for role, (key, _) in roles.items():
                if role == "base_bias":
                    raise ValueError(
                        f"tensor {key!r} is a bias, and the model's {module} has none. "
                        + self.config.ask_base()
                    )
                raise ValueError(f"{CONFIG_FILE} does not target tensor {key!r}: {MISMATCH}")

    def _file(self, key: Key, tensor: Tensor) -> None:
        module, role = self.naming.find(key.module), key.role
        if module is None:
            raise ValueError(
                f"the model has no module {key.module!r} for tensor {key.spelling!r}. "
                + self.config.ask_base()
            )
        if role in ("weight", "bias") and key.is_copy is not None:
            role = f"copied_{role}" if key.is_copy else f"base_{role}"
        self._put(module, role, Saved(key.spelling, tensor))

    def _put(self, module: str, role: str, saved: Saved) -> None:
        # PEFT itself saves some tensors under two keys.
        earlier = self._saved[module].setdefault(role, saved)
        if earlier is not saved and not same_values(earlier.tensor, saved.tensor):
            raise ValueError(
                f"tensors {earlier.key!r} and {saved.key!r} name the same thing, and differ. "
                "Save the adapter again with PEFT's save_pretrained"
            )

    def _is_left_alone(self, module: str) -> bool:
        """Whether PEFT finds no factors for a target, and its initial ones change nothing."""
        config, roles = self.config, self._saved[module].keys()
        if roles & set(LORA_ROLES) or config.starts_random:
            return False
        # These start from the base model's weight, which a saved or tied one would then replace.
        is_replaceable = module in (self.naming.embedding, self.naming.head)
        is_replaceable |= bool(roles & {"weight", "base_weight"})
        return not (is_replaceable and (config.uses_dora or config.subtracts))

    def _add_lora(self, module: str, update: Update) -> None:
        config, spec, rank = self.config, self._open_ended(module), self.config.rank(module)
        a, b = ("embedding_a", "embedding_b") if spec.kind == "embedding" else ("a", "b")
        for axis, role in enumerate((a, b)):
            saved = self._saved[module].get(role)
            shape = saved.tensor.shape if saved else ()
            if len(shape) == 2 and all(shape) and shape[axis] != rank:
                raise ValueError(
                    f"tensor {self._saved[module][role].key!r} has rank {shape[axis]}, but "
                    f"{CONFIG_FILE} gives {rank}: {MISMATCH}"
                )
        update.a = self.take(module, a, (rank, spec.in_features), is_needed=True)
        update.b = self.take(module, b, (spec.out_features, rank), is_needed=True)
        update.scale = config.scale(module)
        if config.uses_dora:
            update.magnitude = self.take(module, "magnitude", (spec.out_features,), is_needed=True)
        if config.has_lora_bias:
            update.lora_bias = self.take(module, "lora_bias", (spec.out_features,), is_needed=True)

    def _open_ended(self, module: str) -> ModuleSpec:
        spec = self.naming.modules[module].spec
        if module == self.naming.embedding:
            return spec._replace(in_features=self.ANY)
        return spec._replace(out_features=self.ANY) if module == self.naming.head else spec
