"""One view of the folders on a disk, on the Hub and in a remote store."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from posixpath import join, split
from typing import NamedTuple

from vllm_lora.storage.file_names import MORE_TEMPLATES, TOKENIZER_FILES


class Listing(NamedTuple):
    """The names of what is directly in a folder."""

    files: Collection[str] = ()
    folders: Collection[str] = ()


class FileTree(ABC):
    """Folders that can be listed. Methods take whole paths, and give names relative to them."""

    @abstractmethod
    def ls(self, folder: str) -> Listing:
        """The folder's listing, which is empty if there is no such folder."""

    def holds(self, path: str) -> bool:
        folder, name = split(path)
        return name in self.ls(folder).files

    def first_of(self, folder: str, names: Iterable[str]) -> str | None:
        return next((name for name in names if self.holds(join(folder, name))), None)

    def named_templates(self, folder: str) -> list[str]:
        names = sorted(self.ls(join(folder, MORE_TEMPLATES)).files)
        return [join(MORE_TEMPLATES, name) for name in names if name.endswith(".jinja")]

    def tokenizer_files(self, *folders: str) -> dict[str, str]:
        """The paths of a tokenizer's files, by name, in the first folder that has any."""
        for folder in folders:
            names = [name for name in TOKENIZER_FILES if self.holds(join(folder, name))]
            if names := names + self.named_templates(folder):
                return {name: join(folder, name) for name in names}
        return {}


class LocalTree(FileTree):
    """This machine's folders. A broken link counts as a file, so that it is not done without."""

    def ls(self, folder: str) -> Listing:
        names = os.listdir(folder) if os.path.isdir(folder) else []
        files = {name for name in names if self.holds(join(folder, name))}
        return Listing(files, [name for name in names if os.path.isdir(join(folder, name))])

    def holds(self, path: str) -> bool:
        return os.path.lexists(path) and (os.path.isfile(path) or not os.path.exists(path))
