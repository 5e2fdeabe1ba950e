"""The adapters of `--lora-dir`: each subfolder, under its name."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.sources.local import locate

logger = logging.getLogger(__name__)


class LoraDir:
    """A folder of adapters. Every call looks at the disk, so they may come, change and go."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def find(self, name: str) -> Path | None:
        """A name's folder, if it has an adapter. Nothing outside the root is ever read."""
        # A name that starts with a dot is hidden, so that a folder can be filled and then renamed.
        if not name or name.startswith(".") or not name.isprintable() or set(name) & {"/", "\\"}:
            return None
        folder = self._root / name
        if not (os.path.isdir(folder) and self._are_inside(name, folder)):
            return None
        try:
            files = locate(folder)
            read = [files.config, files.weights, files.new_embeddings()]
            read += files.tokenizer_files().values()
        except LoRAAdapterNotFoundError:
            return None
        except (ValueError, OSError):
            return folder  # Loading it meets the same fault, and names it.
        return folder if self._are_inside(name, *filter(None, read)) else None

    def list(self) -> dict[str, Path]:
        try:
            names = sorted(os.listdir(self._root))
        except OSError as error:
            logger.warning("--lora-dir cannot be listed: %s", error)
            return {}
        return {name: folder for name in names if (folder := self.find(name))}

    def missing(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if not os.path.isdir(self._root / name)}

    def _are_inside(self, name: str, *paths: Path) -> bool:
        try:
            root, *targets = (Path(os.path.realpath(path)) for path in (self._root, *paths))
        except OSError:  # A link went while it was being followed.
            return False
        if all(target.is_relative_to(root) for target in targets):
            return True
        logger.warning("Adapter %r is not served: a link in it leads out of --lora-dir.", name)
        return False
