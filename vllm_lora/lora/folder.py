"""Find an adapter's files, and notice when they change."""

import os
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.models.files import read_json_object

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (CONFIG_FILE, WEIGHTS_FILE)
_NEW_EMBEDDINGS_FILES = ("new_embeddings.safetensors", "new_embeddings.bin")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEMPLATE_FILE = "chat_template.jinja"
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_WATCHED_FILES = (
    *ADAPTER_FILES,
    _TEMPLATE_FILE,
    *_NEW_EMBEDDINGS_FILES,
    *_VOCABULARY_FILES,
    *_SETTINGS_FILES,
)

Fingerprint = tuple[tuple[str, int, int, int, int], ...]


def locate(path: str) -> Path:
    """The adapter's folder, as an absolute path."""
    folder = Path(os.path.expanduser(path)).absolute()
    if folder.is_file():
        raise ValueError("that is a file. Give the folder that holds it")
    if not folder.is_dir():
        raise LoRAAdapterNotFoundError(
            "the folder was not found. Check the path; an adapter on the Hugging Face Hub must "
            "first be fetched with huggingface_hub.snapshot_download"
        )
    if (folder / "adapter_model.bin").is_file() and not (folder / WEIGHTS_FILE).is_file():
        raise ValueError(
            "adapter_model.bin is not supported. Save the adapter again as safetensors"
        )
    for name in ADAPTER_FILES:
        if not (folder / name).is_file():
            held = sorted(entry.name for entry in folder.iterdir())
            raise LoRAAdapterNotFoundError(
                f"{name} was not found; the folder holds {held[:10]}. Give the folder that PEFT's "
                "save_pretrained wrote"
            )
    for name in _NEW_EMBEDDINGS_FILES:
        if (folder / name).exists():
            raise ValueError(f"added vocabulary ({name}) is not supported")
    return folder


def fingerprint(folder: Path) -> Fingerprint:
    """Changes whenever a file that matters is rewritten, replaced, added or removed."""
    found = []
    for name in _WATCHED_FILES:
        try:
            stat = os.stat(os.path.join(folder, name))
        except FileNotFoundError:
            continue
        found.append((name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return tuple(found)


def is_settled(files: Fingerprint) -> bool:
    """Whether the file clock has ticked since the last write, so that another would show."""
    changed_ns = max(entry[-1] for entry in files)
    counts_whole_seconds = changed_ns % 10**9 == 0
    return abs(time.time_ns() - changed_ns) > (2e9 if counts_whole_seconds else 2e7)


def check_tokenizer(folder: Path, base: Any) -> None:
    """Trainers leave a tokenizer beside the adapter. One that differs from the base model's would
    change what prompts mean, so it must not be ignored."""
    if base is None:
        return
    try:
        if any((folder / name).is_file() for name in _VOCABULARY_FILES):
            own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            vocabulary, end_token, template = own.get_vocab(), own.eos_token, own.chat_template
        else:
            vocabulary, end_token, template = _from_loose_files(folder, base)
    except Exception as error:  # Malformed files raise many kinds.
        raise ValueError(
            f"its tokenizer files cannot be read ({error}). Upgrade transformers if a newer "
            "release saved them, or remove them if they are the base model's"
        ) from error
    differences = {
        "vocabulary": vocabulary != base.get_vocab(),
        "end token": end_token not in (None, base.eos_token),
        "chat template": template and _lines(template) != _lines(base.chat_template),
    }
    if changed := [name for name, differs in differences.items() if differs]:
        raise ValueError(
            f"an adapter's own tokenizer is not supported, and this one has another "
            f"{' and '.join(changed)}. Start the engine with tokenizer= set to this folder, or "
            "remove the tokenizer files from it"
        )


def _from_loose_files(folder: Path, base: Any) -> tuple[dict[str, int], Any, Any]:
    """The vocabulary, end token and template of settings files laid over the base tokenizer."""
    config, special, added = (
        read_json_object(folder / name) if (folder / name).is_file() else {}
        for name in _SETTINGS_FILES
    )
    end_token = config.get("eos_token") or special.get("eos_token")
    if isinstance(end_token, dict):
        end_token = end_token.get("content")
    template = config.get("chat_template")
    if (folder / _TEMPLATE_FILE).is_file():
        template = (folder / _TEMPLATE_FILE).read_text(encoding="utf-8-sig")
    for token_id, token in (config.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = int(token_id)
    return base.get_vocab() | added, end_token, template


def _lines(template: Any) -> list[str]:
    return str(template).removeprefix("\ufeff").splitlines()
