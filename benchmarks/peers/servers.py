"""The peers' HTTP servers, on loopback, behind the client that times ours."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import Any

from benchmarks.http_client import Client
from benchmarks.peers import llama_cpp, vllm_cpu
from benchmarks.peers.gguf_files import convert
from benchmarks.workloads import OUTPUT_TOKENS, PROMPT_TOKENS

_START_SECONDS = 600


class _LlamaClient(Client):
    route = "/completion"

    def body(self, prompt: list[int], adapter: int | None, tokens: int) -> dict[str, Any]:
        return llama_cpp.greedy_body(prompt, adapter, tokens)

    def read(self, event: dict[str, Any]) -> tuple[list[int], list[float]]:
        return event["tokens"], []


@contextmanager
def llama_cpp_server(folders: list[str], dtype: str) -> Iterator[Client]:
    """Start llama.cpp's server with one slot: it batches only requests that share an adapter."""
    port, files = llama_cpp.free_port(), convert(folders, dtype)
    with closing(
        llama_cpp.Server(llama_cpp.command(*files, port, 1, PROMPT_TOKENS + OUTPUT_TOKENS))
    ):
        yield _LlamaClient(port)


@contextmanager
def vllm_server(folders: list[str], dtype: str) -> Iterator[Client]:
    port, settings = llama_cpp.free_port(), vllm_cpu.settings(dtype, folders)
    command = [str(vllm_cpu.PYTHON), "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log"]
    for name, value in settings.items():
        words = [] if value is True else value if isinstance(value, list) else [str(value)]
        command += [f"--{name.replace('_', '-')}", *words]
    command += ["--lora-modules", *(f"adapter{i}={path}" for i, path in enumerate(folders))]
    deadline = time.monotonic() + _START_SECONDS
    environment = os.environ | vllm_cpu.environment()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"vLLM's server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.5)
            yield Client(port)
        finally:
            process.terminate()


SERVERS = {"llama.cpp": llama_cpp_server, "vLLM": vllm_server}


def _is_healthy(port: int) -> bool:
    with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port, 60)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
