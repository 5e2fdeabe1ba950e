"""Read a settings file as editors save it."""

import json
from pathlib import Path

_MAX_BYTES = 16 * 2**20


def read_text(flag: str, path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"{flag} {path!r} is larger than the limit of {_MAX_BYTES} bytes.")
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ValueError(f"{flag} {path!r} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"{flag} {path!r} is not Unicode text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
