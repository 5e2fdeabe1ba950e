"""The model's modules, under the names that an adapter may know them by."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vllm_lora.models.layers import Part


class Module(NamedTuple):
    part: Part
    pieces: tuple[str, ...]  # The model's own modules whose outputs, side by side, are this one's.


class Naming:
    """Today's names, or those of an earlier release of the architecture."""

    def __init__(self, modules: dict[str, Module], backbone: str) -> None:
        self.modules, self.backbone = modules, backbone
        self.embedding, self.head = (
            next((name for name, module in modules.items() if module.part.kind == kind), "")
            for kind in ("embedding", "head")
        )

    def __contains__(self, name: object) -> bool:
        return self.find(str(name)) is not None

    def find(self, name: str) -> str | None:
        """The module's full name. A wrapper can add `model.`, and a bare backbone lacks its own."""
        spellings = name, self.backbone + name, name.removeprefix("model.")
        return next((spelling for spelling in spellings if spelling in self.modules), None)


class Namings:
    def __init__(
        self,
        parts: Mapping[str, Part],
        older_names: Iterable[Mapping[str, tuple[str, ...]]] = (),
        backbone: str = "",
    ) -> None:
        self._all = [
            Naming({name: Module(part, (name,)) for name, part in parts.items()}, backbone)
        ]
        for release in older_names:
            older = {}
            for name, pieces in release.items():
                width = sum(parts[piece].out_features for piece in pieces)
                older[name] = Module(parts[pieces[0]]._replace(out_features=width), pieces)
            self._all.append(Naming(older, ""))

    def __contains__(self, name: object) -> bool:
        return any(name in naming for naming in self._all)

    def best_for(self, names: Iterable[str]) -> Naming:
        names = set(names)
        return max(self._all, key=lambda naming: sum(name in naming for name in names))
