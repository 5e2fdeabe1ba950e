"""From an adapter's path to its weights: find, read, check and pack."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from vllm_lora.config import LoraConfig, ModelConfig
from vllm_lora.exceptions import (
    LoRAAdapterNotFoundError,
    SourceUnavailableError,
    VLLMValidationError,
)
from vllm_lora.host.memory import available_host_bytes
from vllm_lora.lora import sources
from vllm_lora.lora.packing.pack import Packer
from vllm_lora.lora.peft_format.checked import CheckedAdapter
from vllm_lora.lora.peft_format.files import AdapterFiles, SizeLimit
from vllm_lora.lora.peft_format.peft_config import read_settings
from vllm_lora.lora.peft_format.reader import AdapterReader
from vllm_lora.lora.peft_format.warnings import (
    BaseMatch,
    config_warnings,
    weights_warnings,
)
from vllm_lora.lora.sources import local
from vllm_lora.lora.sources.versions import DownloadedVersions
from vllm_lora.model_loader.base_weights import BaseWeights
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.request import Adapter
from vllm_lora.storage.download_cache import DownloadCache
from vllm_lora.storage.remote import is_remote, redacted
from vllm_lora_kernels.ops import LoraWeights

logger = logging.getLogger(__name__)

# A file may be larger than the adapter it gives: its type may be wider, and it may hold up to six
# fp32 copies of the embedding and the head.
_WIDENING, _SPARE_TABLES, _HEADER_BYTES = 4, 6, 2**20
# What a faulty adapter raises. RuntimeError is torch's, as when memory runs out.
FAULTS = ValueError, OSError, RuntimeError, MemoryError
_REMEMBERED_WARNINGS = 2**13


class AdapterLoader:
    """Finds, reads, checks and packs adapters, each of which may take `largest` in memory."""

    def __init__(
        self, info: ModelInfo, model_config: ModelConfig, config: LoraConfig, largest: SizeLimit
    ) -> None:
        model, self._model_config, self.largest = info.build(), model_config, largest
        self.base = BaseWeights(model, None if model_config.dummy_weights else info.files)
        dtype = None if config.dtype == "auto" else getattr(torch, config.dtype)
        self._reader = AdapterReader(model, self.base, dtype, config.max_rank)
        self._packer = Packer(model, self.base, dtype)
        head = model.lm_head.spec
        self._spare_bytes = _HEADER_BYTES + _SPARE_TABLES * 4 * head.in_features * head.out_features
        self.versions = DownloadedVersions()
        self._cache = DownloadCache(model_config.download_dir, model_config.max_download_bytes)
        self._base_match = BaseMatch(info)
        # Takes the adapter's folder and a warning. A file is read again after each eviction.
        self.warn: Callable[[str, str], object] = functools.lru_cache(_REMEMBERED_WARNINGS)(
            functools.partial(logger.warning, "Adapter in %r: %s")
        )

    @contextmanager
    def locate(self, path: str, refresh: bool = False) -> Iterator[AdapterFiles]:
        """An adapter's local files, which no process evicts during the block. A Hub id or an
        address keeps its version until a `refresh`."""
        if not refresh or not sources.is_downloaded(path):
            with self.locate_on_disk(path) as files:
                if files:
                    yield files
                    return
        with sources.download(path, self._model_config, self._file_limit) as folder:
            files = local.locate(folder)
            if self.versions.record(path, files, refresh or not is_remote(path)) == files:
                yield files
                return
        with self.locate_on_disk(path) as files:  # A concurrent call may have set the version.
            if files is None:
                raise ValueError(
                    "the version in use has left the download cache, and the store now holds "
                    "another. Set load_inplace to take that one, or raise max_download_bytes"
                )
            yield files

    @contextmanager
    def locate_on_disk(self, path: str) -> Iterator[AdapterFiles | None]:
        """What `locate` gives, or None if that would take a download."""
        if not sources.is_downloaded(path):
            yield local.locate(path)
        elif (files := self.versions.get(path)) and is_remote(path):
            with self._cache.holding(files.folder) as is_whole:
                yield files if is_whole else None
        else:
            yield files if files and files.weights.exists() and files.config.exists() else None

    @contextmanager
    def locate_again(self, adapter: Adapter) -> Iterator[AdapterFiles]:
        """The files that an adapter was read from or, if those were evicted, the ones now at its
        address. The caller must compare their digest."""
        folder = Path(adapter.folder)
        files = AdapterFiles(folder, folder / adapter.weights_file)
        if not (adapter.address and self._cache.owns(folder)):
            yield files
            return
        with self._cache.holding(folder) as is_whole:
            if is_whole:
                yield files
                return
        with sources.download(adapter.address, self._model_config, self._file_limit) as folder:
            yield local.locate(folder)

    def read(self, files: AdapterFiles) -> CheckedAdapter:
        """Read the files, check them against the model, and log any warnings."""
        settings = read_settings(files.config)
        checked = self._reader.read(files, settings, self._file_limit)
        for warning in (
            *config_warnings(settings),
            *self._base_match.warnings(files, settings),
            *weights_warnings(checked),
        ):
            self.warn(str(files.folder), warning)
        return checked

    def pack(self, checked: CheckedAdapter) -> LoraWeights:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            weights = self._packer.pack(checked)
        if weights.data.nbytes > self.largest.num_bytes:
            raise ValueError(
                f"it takes {weights.data.nbytes} bytes, and adapters may take "
                f"{self.largest.num_bytes} in all. Raise {self.largest.setting}"
            )
        return weights

    @property
    def _file_limit(self) -> SizeLimit:
        num_bytes, setting = self.largest
        return min(SizeLimit(_WIDENING * num_bytes + self._spare_bytes, setting), readable_limit())


def readable_limit() -> SizeLimit:
    """The largest file that free memory allows, since reading one takes twice its size."""
    return SizeLimit(available_host_bytes() // 2, "this machine's free memory")


@contextmanager
def naming_the_adapter(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        name, path = redacted(str(name)), redacted(path)  # Some callers name it by its path.
        kind = VLLMValidationError
        if isinstance(error, LoRAAdapterNotFoundError | FileNotFoundError):
            kind = LoRAAdapterNotFoundError
        elif isinstance(error, SourceUnavailableError):
            kind = SourceUnavailableError
        raise kind(
            f"Cannot load adapter {name!r} from {path!r}: {as_sentence(error)}",
            parameter="lora_request",
        ) from error


def as_sentence(error: BaseException) -> str:
    text = str(error) or type(error).__name__
    return text if text.endswith((".", "?")) else f"{text}."
