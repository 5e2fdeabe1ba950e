"""Find the zeros that an unfinished upload leaves in a file which was preallocated at its size.

Trained values are never zero many times in a row. What does have such runs is let through: an
untrained lora_B, an embedding's lora_A, biases, whole rows of padding, and pruned tensors.
"""

import re
import zipfile
from pathlib import Path

import numpy as np

from vllm_lora.lora.pacing import paced
from vllm_lora.lora.peft_format.files import AdapterFiles
from vllm_lora.lora.peft_format.peft_config import read_settings
from vllm_lora.model_loader.files import tensor_spans

_PAGE_BYTES = 4096  # Writers stop at a multiple of this, unless they are cut off.
_MIN_RUN, _MIN_LAST_RUN, _SHORT_RUN = 32, 4, 256  # Values.
_MAY_HOLD_ANY_ZEROS = re.compile(r"lora_embedding_A|bias$")
_MAY_BE_ALL_ZERO = re.compile(r"norm|tokens_delta")  # Gemma's norms start so.


def require_no_holes(files: AdapterFiles) -> None:
    """Raise `ValueError` if part of a file has not arrived. The files have passed other checks."""
    starts_with_zero_a = read_settings(files.config).get("init_lora_weights") == "mica"
    for path in filter(None, (files.weights, files.new_embeddings())):
        is_archive = path.suffix != ".safetensors"
        if where := _bad_member(path) if is_archive else _find_hole(path, starts_with_zero_a):
            raise ValueError(
                f"{path.name} has zeros in {where!r}, as a preallocated file has until its upload "
                "ends. If the file is complete, serve it with --lora-modules or "
                "/v1/load_lora_adapter"
            )
    for name, path in files.tokenizer_files().items():
        if name.endswith((".jinja", ".txt")) and bytes(8) in path.read_bytes():
            raise ValueError(f"{name} has zeros in it, as it has until its upload ends")


def _bad_member(path: Path) -> str | None:
    """The first part of a torch archive that fails its checksum, which torch does not look at."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())
            return archive.testzip() if has_checksums else None
    except (zipfile.BadZipFile, NotImplementedError):  # torch's older format.
        return None


def _find_hole(path: Path, starts_with_zero_a: bool) -> str | None:
    spans, zero_bs = tensor_spans(path), []
    with path.open("rb") as file:
        for name, shape, start, stop in paced(spans):
            size, is_last = int(np.prod(shape)), stop == spans[-1].stop
            if not size or _MAY_HOLD_ANY_ZEROS.search(name):
                continue
            file.seek(start)
            values = np.frombuffer(file.read(stop - start), f"u{(stop - start) // size}")
            if (num_nonzero := np.count_nonzero(values)) == size:
                continue
            if num_nonzero:
                if _has_hole(values, shape[-1], start, is_last, is_factor="lora_" in name):
                    return name
            elif "lora_B" in name:
                zero_bs.append(name)
            elif not (_MAY_BE_ALL_ZERO.search(name) or (starts_with_zero_a and "lora_A" in name)):
                return name
    # Training moves all of a layer's B matrices, so it does not leave just the file's last at zero.
    is_one_of_many = sum("lora_B" in span.name for span in spans) > 1
    return zero_bs[0] if is_one_of_many and zero_bs == [spans[-1].name] else None


def _has_hole(values: np.ndarray, width: int, offset: int, is_last: bool, is_factor: bool) -> bool:
    """Whether a tensor that is partly zero has a run of zeros that only an upload explains."""
    edges = np.flatnonzero(np.diff(values == 0, prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2]
    lengths, ends_file = stops - starts, is_last & (stops == len(values))
    if (lengths < _SHORT_RUN).sum() > max(2, np.count_nonzero(values) / 100):  # Pruned or padded.
        return bool((ends_file & (lengths >= _PAGE_BYTES)).any())
    is_mid_row = (starts % width != 0) | (stops % width != 0)
    at_page = (offset + edges * values.itemsize) % _PAGE_BYTES == 0
    if is_factor:  # The run may go on in the next tensor. A table often has padding at its ends.
        at_page |= (edges == 0) | (edges == len(values))
    is_paged = at_page[::2] & (at_page[1::2] | ends_file)
    is_hole = (lengths >= _MIN_RUN) & (is_mid_row | is_paged)
    return bool((is_hole | (ends_file & is_factor & (lengths >= _MIN_LAST_RUN))).any())
