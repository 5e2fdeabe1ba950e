"""The tokenizer that a trainer left beside an adapter."""

import copy
import functools
import hashlib
import json
import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from tokenizers.processors import TemplateProcessing
from transformers import AddedToken, AutoTokenizer

from vllm_lora.lora.peft_format.files import AdapterFiles
from vllm_lora.model_loader.files import LFS_POINTER
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.model_loader.tokenizer import as_plain_utf8, staged, start_tokens
from vllm_lora.storage.file_names import (
    MORE_TEMPLATES,
    SETTINGS_FILES,
    TEMPLATE_FILE,
    VOCABULARY_FILES,
)

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 128 * 2**20
_KEPT = 32  # Beyond those that requests are using. One can take 100 MB.
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"
# Settings that a tokenizer's class builds into it, so that they cannot be laid over another.
_BUILT_IN_SETTINGS = "add_prefix_space", "legacy", "do_lower_case"


class AdapterTokenizers:
    """A thread-safe cache of adapters' tokenizers. Adapters with equal files share one."""

    def __init__(self, model: ModelInfo) -> None:
        self._base, self._base_rows = model.tokenizer, model.vocab_size
        self._base_settings = model.tokenizer_settings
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
        """An adapter's own tokenizer and its key, or None if it behaves as the base model's does.
        Most trainers save a mere copy; any difference in a token or a text makes it its own."""
        if self._base is None:
            return None
        key, tokenizer = self._shared(_read(files.tokenizer_files()))
        num_tokens, num_rows = len(tokenizer), max(vocab_size, len(self._base))
        # A padding token is often added with no row, and no prompt needs it.
        if num_tokens - (tokenizer.pad_token_id == num_rows) > num_rows:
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
            files = {name: as_plain_utf8(name, content) for name, content in files.items()}
            if files.keys() & set(VOCABULARY_FILES):
                own = _from_whole_files(files, base, self._hf_config)
                _drop_final_eos(own, base)
            else:
                own = _laid_over(base, self._base_settings, files)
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
        # Only a fast tokenizer can show its whole pipeline.
        is_base = own.is_fast and base.is_fast and _behaviour(own) == self._base_behaviour
        return base if is_base else own

    @functools.cached_property
    def _base_behaviour(self) -> tuple[Any, ...]:
        return _behaviour(self._base)


def _read(paths: Mapping[str, Path]) -> dict[str, bytes]:
    files = {}
    for name, path in paths.items():
        if not path.is_file() or not 0 < path.stat().st_size <= _MAX_FILE_BYTES:
            raise ValueError(f"{name} is empty, or is not a file of up to {_MAX_FILE_BYTES} bytes")
        files[name] = path.read_bytes()
        if files[name].startswith(LFS_POINTER):
            raise ValueError(f"{name} is a Git LFS pointer. Run `git lfs pull`")
    return files


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    """All that decides a fast tokenizer's ids and text. Each call sets truncation and padding, and
    the post-processor only adds the tokens that `encode` shows."""
    backend = tokenizer.backend_tokenizer
    stages = backend.normalizer, backend.pre_tokenizer, backend.model, backend.decoder
    saved = [None if stage is None else stage.__getstate__() for stage in stages]
    added = {i: token.__getstate__() for i, token in backend.get_added_tokens_decoder().items()}
    named = dict(tokenizer.special_tokens_map)  # A template may write any of these.
    if "pad_token" not in str(tokenizer.chat_template):
        named.pop("pad_token", None)
    settings = tokenizer.split_special_tokens, tokenizer.clean_up_tokenization_spaces
    return saved, added, tokenizer.encode("a"), named, tokenizer.chat_template, settings


def _from_whole_files(files: Mapping[str, bytes], base: Any, hf_config: Any) -> Any:
    """Load a tokenizer with its own vocabulary. Without tokenizer_config.json, the base's
    applies."""
    settings = {"tokenizer_class": type(base).__name__, **base.special_tokens_map}
    settings |= {key: base.init_kwargs[key] for key in _BUILT_IN_SETTINGS & base.init_kwargs.keys()}
    if VOCABULARY_FILES[0] not in files:  # That one says itself what goes before a text.
        settings["add_bos_token"] = bool(start_tokens(base))
    with staged({SETTINGS_FILES[0]: json.dumps(settings).encode(), **files}, {}) as folder:
        # The model's type can overrule the class that the files name, as it did for the base.
        return AutoTokenizer.from_pretrained(folder, config=hf_config, trust_remote_code=False)


def _drop_final_eos(own: Any, base: Any) -> None:
    """Undo a trainer's add_eos_token, since a prompt that ends so has no continuation."""
    own_ends, base_ends = (one.encode("a")[-1:] == [one.eos_token_id] for one in (own, base))
    if own_ends and not base_ends:
        _add_only(own, start_tokens(own))


def _add_only(tokenizer: Any, start: list[int]) -> None:
    """Have the tokenizer put `start` before a text, and nothing after it."""
    if not tokenizer.is_fast:
        tokenizer.add_bos_token, tokenizer.add_eos_token = bool(start), False
        return
    added = {"id": "start", "ids": start, "tokens": tokenizer.convert_ids_to_tokens(start)}
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "start $A", special_tokens=[added]
    )


def _laid_over(base: Any, base_settings: Mapping[str, Any], files: Mapping[str, bytes]) -> Any:
    """The base tokenizer with the tokens, settings and templates of files with no vocabulary."""
    config, special, listed = (json.loads(files.get(name, b"{}")) for name in SETTINGS_FILES)
    for key in _BUILT_IN_SETTINGS:
        if {config.get(key), base.init_kwargs.get(key)} == {True, False}:
            raise ValueError(f"{key} differs from the base's, which needs {VOCABULARY_FILES[0]}")
    own = copy.deepcopy(base)
    added = {int(token_id): {"content": token} for token, token_id in listed.items()}
    added |= {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
    _add_tokens(own, added)
    for name in "bos_token", "eos_token", "unk_token", "pad_token":
        if token := config.get(name) or special.get(name):
            content = token["content"] if isinstance(token, dict) else token
            own.add_special_tokens({name: content})
    own.split_special_tokens = config.get("split_special_tokens", base.split_special_tokens)
    # The base's own value may be one that its tokenizer.json overrules.
    if (adds_bos := config.get("add_bos_token")) not in (None, base_settings.get("add_bos_token")):
        _add_only(own, [own.bos_token_id] if adds_bos and own.bos_token else [])
    own.chat_template = _templates(config.get("chat_template"), files)
    return own


def _add_tokens(tokenizer: Any, by_id: Mapping[int, Mapping[str, Any]]) -> None:
    """Add tokens at their ids, also one that the tokenizer has but would match in another way."""
    present = tokenizer.added_tokens_decoder
    for token_id, token in sorted(by_id.items()):
        content, options = token["content"], {n: token[n] for n in _TOKEN_OPTIONS if n in token}
        wanted = {"content": content, **options}
        if any(getattr(present.get(token_id), key, None) != v for key, v in wanted.items()):
            tokenizer.add_tokens([AddedToken(content, **options)])
        if tokenizer.convert_tokens_to_ids(content) != token_id:
            raise ValueError(f"{content!r} cannot be id {token_id} of the base tokenizer")


def _templates(in_config: Any, files: Mapping[str, bytes]) -> Any:
    """The chat template, or several by name. As in transformers, files win over the config."""
    named = {Path(n).stem: files[n].decode() for n in files if n.startswith(MORE_TEMPLATES)}
    template = files[TEMPLATE_FILE].decode() if TEMPLATE_FILE in files else in_config
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return named | ({"default": template} if template else {}) if named else template
