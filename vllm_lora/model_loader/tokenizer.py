"""Load a tokenizer with transformers, from files saved in any way that `storage.text` reads."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import SourceUnavailableError, VLLMValidationError
from vllm_lora.model_loader.files import ModelFiles
from vllm_lora.storage.file_names import (
    MODEL_CONFIG_FILE,
    SETTINGS_FILES,
    TEMPLATE_FILE,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
)
from vllm_lora.storage.hub import HubRepository
from vllm_lora.storage.text import decode, read_json_object
from vllm_lora.storage.tree import LocalTree


def load_tokenizer(
    config: ModelConfig, files: ModelFiles, hf_config: Any
) -> tuple[Any, Mapping[str, Any]]:
    """The base model's tokenizer, or None under skip_tokenizer_init, and its saved settings."""
    if config.tokenizer is None:
        return None, {}
    try:
        folder, source, revision = _locate(config.tokenizer, config, files)
        rewritten = _rewritten(folder) if folder else {}
        links = {path.name: path for path in folder.iterdir()} if folder and rewritten else {}
        with staged(rewritten, links) if rewritten else nullcontext(source) as source:
            tokenizer = AutoTokenizer.from_pretrained(
                source,
                revision=revision,
                cache_dir=config.download_dir,
                token=config.hf_token,
                trust_remote_code=config.trust_remote_code,
                use_fast=not config.slow_tokenizer,
                config=hf_config if config.tokenizer == config.model else None,
            )
        tokenizer.name_or_path = os.path.expanduser(config.tokenizer)
        # Given no tokenizer files, transformers 5 can return one with special tokens only.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        tokenizer.encode("a")  # Some settings are first looked at here.
    except SourceUnavailableError as error:
        message = f"Cannot load a tokenizer from {config.tokenizer!r}: {error}."
        raise SourceUnavailableError(message, parameter="tokenizer") from error
    except Exception as error:  # transformers raises many kinds for missing or bad files.
        raise VLLMValidationError(
            f"Cannot load a tokenizer from {config.tokenizer!r}: {' '.join(str(error).split())}. "
            "Name one with tokenizer=, upgrade transformers if a newer release saved it, or pass "
            "skip_tokenizer_init=True and give prompts as token ids.",
            parameter="tokenizer",
        ) from error
    settings = folder / SETTINGS_FILES[0] if folder else None
    return tokenizer, read_json_object(settings) if settings and settings.is_file() else {}


def start_tokens(tokenizer: Any) -> list[int]:
    """The special tokens, such as BOS, that start any text. Many models answer badly without."""
    whole = tokenizer.encode("a", add_special_tokens=True)
    bare = tokenizer.encode("a", add_special_tokens=False)
    return whole[: whole.index(bare[0])] if bare and bare[0] in whole else []


def as_plain_utf8(name: str, content: bytes) -> bytes:
    """A tokenizer file as transformers needs it. It takes a byte-order mark for text."""
    try:
        return content if name.endswith(".model") else decode(content).encode()
    except UnicodeError:
        raise ValueError(f"{name} is not Unicode text. Save it as UTF-8") from None


@contextmanager
def staged(contents: Mapping[str, bytes], links: Mapping[str, Path]) -> Iterator[str]:
    """A temporary folder with these files, and with links to those others."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        for name in links.keys() - os.listdir(folder):
            Path(folder, name).symlink_to(links[name])
        yield folder


def _locate(
    name: str, config: ModelConfig, files: ModelFiles
) -> tuple[Path | None, str, str | None]:
    """The folder with the tokenizer's files, and the path or Hub id and revision to load it by."""
    path, revision = os.path.expanduser(name), config.tokenizer_revision
    if os.path.exists(path):
        return Path(path).absolute() if os.path.isdir(path) else None, path, None
    is_beside_model = (name, revision) == (files.name, config.revision)
    repository = (is_beside_model and files.repository) or HubRepository(name, revision, config)
    # transformers does without a file for which the Hub gave no answer, so fetch them first. With
    # no listing, ask for no more than it always does: its cache knows nothing of the others.
    is_whole = repository.find(VOCABULARY_FILES[0]) is not None and repository.listing() is not None
    names = TOKENIZER_FILES if is_whole else SETTINGS_FILES
    repository.fetch([*repository.named_templates(""), *names, TEMPLATE_FILE])
    if is_whole and is_beside_model and not (config.trust_remote_code or config.slow_tokenizer):
        return repository.snapshot, str(repository.snapshot), None  # It need not ask the Hub.
    return repository.snapshot, name, repository.revision


def _rewritten(folder: Path) -> dict[str, bytes]:
    """The tokenizer's text files converted to plain UTF-8, or none if all already are."""
    names = *LocalTree().tokenizer_files(str(folder)), MODEL_CONFIG_FILE
    saved = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    plain = {name: as_plain_utf8(name, content) for name, content in saved.items()}
    return plain if plain != saved else {}
