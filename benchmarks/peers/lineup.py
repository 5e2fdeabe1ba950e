"""The peers that `--peers` chooses from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmarks.arena import Arena, start_peft
from benchmarks.contenders import Contender
from benchmarks.peers import llama_cpp, vllm_cpu
from benchmarks.report import has_bfloat16


class Peer(NamedTuple):
    engine: str  # "llama.cpp", "vLLM" or "PEFT"
    dtype: str
    version: Callable[[], str]
    program: Path | None = None  # Present once `scripts/install-peers` has run.

    @property
    def name(self) -> str:
        return f"{self.engine} {self.dtype}"

    @property
    def searches_beams(self) -> bool:
        return self.engine != "llama.cpp"

    def start(
        self, arena: Arena, context: int, folders: list[str] | None = None
    ) -> AbstractContextManager[Contender]:
        """Start this peer, for up to `context` tokens in a prompt and its output."""
        if (self.engine, self.dtype, folders) == ("PEFT", "float32", None):
            return nullcontext(arena.reference)
        folders = folders or arena.folders
        if self.engine == "llama.cpp":
            return closing(llama_cpp.LlamaCpp(folders, self.dtype, context, arena.model))
        if self.engine == "vLLM":
            return closing(vllm_cpu.Vllm(folders, self.dtype, model=arena.model))
        return closing(start_peft(folders, self.dtype, arena.model))


_DTYPES = "float32", "bfloat16"
PEERS = {
    peer.name.lower().replace(" ", "-"): peer
    for peer in (
        *(Peer("llama.cpp", d, llama_cpp.version, llama_cpp.PROGRAM) for d in ("f16", "bf16")),
        *(Peer("vLLM", d, vllm_cpu.version, vllm_cpu.PYTHON) for d in _DTYPES),
        *(Peer("PEFT", d, lambda: f"peft {version('peft')}") for d in _DTYPES),
    )
}


def default_peers() -> list[str]:
    if has_bfloat16():
        return ["llama.cpp-f16", "llama.cpp-bf16", "vllm-bfloat16", "peft-float32", "peft-bfloat16"]
    return ["llama.cpp-f16", "vllm-float32", "peft-float32"]


def installed(keys: list[str]) -> list[str]:
    """The peers among `keys` that are installed. The others are reported."""
    missing = [key for key in keys if (program := PEERS[key].program) and not program.exists()]
    for key in missing:
        command = f"scripts/install-peers {key.partition('-')[0]}"
        print(f"{PEERS[key].name} is not installed, so it is left out. Run: {command}\n")
    return [key for key in keys if key not in missing]
