"""The model and adapters as 16-bit GGUF files, made once by llama.cpp's own converters."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.peers import FOLDER
from benchmarks.workloads import MODEL

SOURCE, _CACHE = FOLDER / "llama.cpp", FOLDER / "gguf"
# One process for all files, since a converter spends most of its time importing torch.
_RUN_EACH = """
import json, os, runpy, sys
for output, *arguments in json.load(sys.stdin):
    sys.argv = [*arguments, "--outfile", output + ".part"]
    runpy.run_path(arguments[0], run_name="__main__")
    os.rename(output + ".part", output)
"""


def convert(folders: list[str], dtype: str, name: str = MODEL) -> tuple[str, list[str]]:
    """Convert the model and adapters to `dtype`, f16 or bf16, and return their paths."""
    from transformers.utils import cached_file

    base = Path(cached_file(name, "model.safetensors")).parent
    cached_file(name, "tokenizer.json"), cached_file(name, "tokenizer_config.json")
    model = _CACHE / f"{base.name}-{dtype}.gguf"
    adapters = [_CACHE / f"{_digest(Path(folder))}-{dtype}.gguf" for folder in folders]
    commands = {model: ["convert_hf_to_gguf.py", str(base)]} | {
        file: ["convert_lora_to_gguf.py", folder, "--base", str(base), "--no-lazy"]
        for file, folder in zip(adapters, folders, strict=True)
    }
    missing = [
        [str(file), *command, "--outtype", dtype]
        for file, command in commands.items()
        if not file.exists()
    ]
    if missing:
        _CACHE.mkdir(exist_ok=True)
        done = subprocess.run(
            [sys.executable, "-c", _RUN_EACH],
            input=json.dumps(missing),
            cwd=SOURCE,
            text=True,
            capture_output=True,
        )
        if done.returncode:
            raise RuntimeError(f"llama.cpp's converter failed:\n{done.stderr[-2000:]}")
    return str(model), [str(file) for file in adapters]


def _digest(folder: Path) -> str:
    contents = b"".join(file.read_bytes() for file in sorted(folder.iterdir()))
    return hashlib.sha256(contents).hexdigest()[:16]
