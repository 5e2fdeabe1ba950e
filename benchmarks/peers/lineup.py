"""The peers that `--peers` chooses from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmarks.arena import Arena, start_peft
from benchmarks.contenders import Contender
from benchmarks.peers import llama_cpp, vllm_cpu
from benchmarks.report import has_bfloat16


class Peer(NamedTuple):
    name: str
    # Its second argument is the most tokens in a prompt and its output.
    start: Callable[[Arena, int], AbstractContextManager[Contender]]
    version: Callable[[], str]
    program: Path | None = None  # Present once `scripts/install-peers` has run.
    searches_beams: bool = True


def _llama_cpp(dtype: str, arena: Arena, context: int) -> AbstractContextManager[Contender]:
    return closing(llama_cpp.LlamaCpp(arena.folders, dtype, context))


def _vllm(dtype: str, arena: Arena, _: int) -> AbstractContextManager[Contender]:
    return closing(vllm_cpu.Vllm(arena.folders, dtype))


def _peft(dtype: str, arena: Arena, _: int) -> AbstractContextManager[Contender]:
    if dtype == "float32":
        return nullcontext(arena.reference)
    return closing(start_peft(arena.folders, dtype))


_DTYPES = "float32", "bfloat16"
PEERS = {
    **{
        f"llama.cpp-{d}": Peer(
            f"llama.cpp {d}", partial(_llama_cpp, d), llama_cpp.version, llama_cpp.PROGRAM, False
        )
        for d in ("f16", "bf16")
    },
    **{
        f"vllm-{d}": Peer(f"vLLM {d}", partial(_vllm, d), vllm_cpu.version, vllm_cpu.PYTHON)
        for d in _DTYPES
    },
    **{
        f"peft-{d}": Peer(f"PEFT {d}", partial(_peft, d), lambda: f"peft {version('peft')}")
        for d in _DTYPES
    },
}


def default_peers() -> list[str]:
    if has_bfloat16():
        return ["llama.cpp-f16", "llama.cpp-bf16", "vllm-bfloat16", "peft-float32", "peft-bfloat16"]
    return ["llama.cpp-f16", "vllm-float32", "peft-float32"]


def installed(keys: list[str]) -> list[str]:
    """Those of `keys` that can run. The others are reported."""
    missing = [key for key in keys if (program := PEERS[key].program) and not program.exists()]
    for key in missing:
        command = f"scripts/install-peers {key.partition('-')[0]}"
        print(f"{PEERS[key].name} is not installed, so it is left out. Run: {command}\n")
    return [key for key in keys if key not in missing]
