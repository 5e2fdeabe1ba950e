"""The tokenizer that a trainer left beside an adapter."""

import copy
import hashlib
import json
import logging
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from transformers import AddedToken, AutoTokenizer

from vllm_lora.lora.folder import (
    MORE_TEMPLATES,
    SETTINGS_FILES,
    TEMPLATE_FILE,
    VOCABULARY_FILES,
    AdapterFiles,
)
from vllm_lora.models.files import LFS_POINTER
from vllm_lora.models.info import ModelInfo

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 128 * 2**20
_KEPT = 32  # Beyond those that requests are using. One can take 100 MB.
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"


class AdapterTokenizers:
    """Safe to use from several threads. Adapters with equal files share one tokenizer."""

    def __init__(self, model: ModelInfo) -> None:
        self._base, self._base_rows = model.tokenizer, model.vocab_size
        self._hf_config, self._lock = model.hf_config, threading.Lock()
        self._alive: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._recent: OrderedDict[str, Any] = OrderedDict()

    def find(self, key: str) -> Any:
        """The tokenizer that `load` gave with this key, or None if it has left memory."""
        with self._lock:
            if (tokenizer := self._alive.get(key)) is not None:
                self._recent[key] = tokenizer
                self._recent.move_to_end(key)
                if len(self._recent) > _KEPT:
                    self._recent.popitem(last=False)
            return tokenizer

    def load(self, files: AdapterFiles, vocab_size: int) -> tuple[str, Any] | None:
        """A key and the tokenizer, or None where the base model's serves: most trainers save a mere
        copy of it. Only another vocabulary, end token or chat template makes one its own."""
        if self._base is None:
            return None
        key, tokenizer = self._shared(_read(files.tokenizer_files()))
        num_tokens, most = len(tokenizer), max(vocab_size, len(self._base))
        # A padding token is often added with no row, and no prompt needs it.
        if num_tokens - (tokenizer.pad_token_id == most) > most:
            raise ValueError(
                f"its tokenizer has {num_tokens} tokens, but the model and the adapter have "
                f"rows for {vocab_size}. Save it with save_embedding_layers=True if the vocabulary "
                "was resized for training; if not, remove the tokenizer files"
            )
        if vocab_size > self._base_rows >= num_tokens:
            logger.warning(
                "%r has rows for added tokens, but no tokenizer that knows them. If it was trained "
                "with one, save that in the same folder.",
                str(files.folder),
            )
        return None if tokenizer is self._base else (key, tokenizer)

    def _shared(self, files: Mapping[str, bytes]) -> tuple[str, Any]:
        if not files:
            return "", self._base
        digests = [(name, hashlib.sha256(content).digest()) for name, content in files.items()]
        key = hashlib.sha256(repr(digests).encode()).hexdigest()
        if (tokenizer := self.find(key)) is None:
            built = self._build(files)
            with self._lock:
                tokenizer = self._alive.setdefault(key, built)
            self.find(key)  # Counts as a use.
        return key, tokenizer

    def _build(self, files: Mapping[str, bytes]) -> Any:
        base = self._base
        try:
            if files.keys() & set(VOCABULARY_FILES):
                own = _from_whole_files(files, base, self._hf_config)
                _drop_final_eos(own, base)
            else:
                own = _laid_over(base, files)
            own.decode(own.encode("a"))  # Some settings are first looked at here.
        except Exception as error:  # Malformed files raise many kinds.
            raise ValueError(
                f"its tokenizer files ({', '.join(files)}) cannot be read: {error}. Upgrade "
                "transformers if a newer release saved them, or remove them if they are the base "
                "model's"
            ) from error
        own.chat_template = own.chat_template or base.chat_template
        if own.eos_token is None:
            own.eos_token = base.eos_token
        is_base = (
            own.eos_token == base.eos_token
            and _templates(own) == _templates(base)
            and own.get_vocab() == base.get_vocab()
        )
        return base if is_base else own


def _read(paths: Mapping[str, Path]) -> dict[str, bytes]:
    files = {}
    for name, path in paths.items():
        if not path.is_file() or not 0 < path.stat().st_size <= _MAX_FILE_BYTES:
            raise ValueError(f"{name} is empty, or is not a file of up to {_MAX_FILE_BYTES} bytes")
        files[name] = path.read_bytes()
        if files[name].startswith(LFS_POINTER):
            raise ValueError(f"{name} is a Git LFS pointer. Run `git lfs pull`")
    return files


def _templates(tokenizer: Any) -> dict[str, list[str]]:
    named = tokenizer.chat_template
    named = named if isinstance(named, dict) else {"default": named}
    return {name: str(text).removeprefix("\ufeff").splitlines() for name, text in named.items()}


def _text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")


def _from_whole_files(files: Mapping[str, bytes], base: Any, hf_config: Any) -> Any:
    """From a copy, since transformers reads neither a byte-order mark nor UTF-16."""
    settings = {"tokenizer_class": type(base).__name__, **base.special_tokens_map}
    files = {SETTINGS_FILES[0]: json.dumps(settings).encode(), **files}
    with tempfile.TemporaryDirectory() as copies:
        for name, content in files.items():
            path = Path(copies) / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content if name.endswith(".model") else _text(content).encode())
        # The model's type can overrule the class that the files name, as it did for the base.
        return AutoTokenizer.from_pretrained(copies, config=hf_config, trust_remote_code=False)


def _drop_final_eos(own: Any, base: Any) -> None:
    """Trainers set add_eos_token for their examples. A prompt that ends so has no continuation."""
    own_ends, base_ends = (one.encode("a")[-1:] == [one.eos_token_id] for one in (own, base))
    if own_ends and not base_ends:
        if own.is_fast and base.is_fast:
            own.backend_tokenizer.post_processor = base.backend_tokenizer.post_processor
        else:
            own.add_eos_token = False


def _laid_over(base: Any, files: Mapping[str, bytes]) -> Any:
    """The base tokenizer with the added tokens, special tokens and template of settings files."""
    config, special, listed = (json.loads(files.get(name, b"{}")) for name in SETTINGS_FILES)
    added = {int(token_id): {"content": token} for token, token_id in listed.items()}
    added |= {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
    own = copy.deepcopy(base)
    for token_id, token in sorted(added.items()):
        if own.convert_tokens_to_ids(token["content"]) != token_id:
            options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
            own.add_tokens([AddedToken(token["content"], **options)])
        if own.convert_tokens_to_ids(token["content"]) != token_id:
            raise ValueError(f"{token['content']!r} cannot be id {token_id} of the base tokenizer")
    for name in "bos_token", "eos_token", "unk_token", "pad_token":
        if token := config.get(name) or special.get(name):
            content = token["content"] if isinstance(token, dict) else token
            own.add_special_tokens({name: content})
    named = {Path(n).stem: _text(files[n]) for n in files if n.startswith(MORE_TEMPLATES)}
    template = config.get("chat_template")
    if TEMPLATE_FILE in files:
        template = _text(files[TEMPLATE_FILE])
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    elif named:
        template = named | ({"default": template} if template else {})
    own.chat_template = template
    return own
