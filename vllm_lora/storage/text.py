"""Text files, read alike however an editor saved them."""

import io
import json
import os
from pathlib import Path
from typing import Any

from vllm_lora.exceptions import VLLMValidationError

MAX_TEXT_BYTES = 16 * 2**20


def decode(content: bytes) -> str:
    """The text of UTF-8, UTF-16 or UTF-32 bytes, with no byte-order mark and Unix line ends."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()


def read_text(path: str | os.PathLike[str], parameter: str | None = None) -> str:
    """A settings file's text. Errors name the `parameter` that gave its path, and quote nothing
    of the file, which may hold a key."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
        if len(content) <= MAX_TEXT_BYTES:
            return decode(content)
        problem = f"is larger than the limit of {MAX_TEXT_BYTES} bytes"
    except UnicodeDecodeError:
        problem = "is not Unicode text. Save it as UTF-8"
    except (OSError, ValueError) as error:
        problem = f"cannot be read: {getattr(error, 'strerror', error)}"
    message = f"{parameter or 'The file'} {os.fspath(path)!r} {problem}."
    raise VLLMValidationError(message, parameter=parameter)


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise VLLMValidationError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise VLLMValidationError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content
