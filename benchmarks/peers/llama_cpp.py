"""llama.cpp's server, on loopback, with an adapter named in each request."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import Any

from benchmarks.peers.gguf_files import SOURCE, convert
from benchmarks.workloads import MODEL, Job

PROGRAM = SOURCE / "build/bin/llama-server"


def command(model: str, adapters: list[str], port: int, slots: int, context: int) -> list[str]:
    """llama-server's command line, for files from `convert` and `context` tokens in each slot. The
    defaults for flash attention, batch sizes and the cache's layout are as fast as any."""
    words = [str(PROGRAM), "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    if adapters:
        words += ["--lora", ",".join(adapters), "--lora-init-without-apply"]
    words += ["--parallel", str(slots), "--ctx-size", str(slots * context)]
    words += ["--threads-http", str(slots + 32), "--offline", "--no-ui", "--log-verbosity", "1"]
    # Prompts never repeat, so saving them would be wasted time.
    return [*words, "--cache-ram", "0", "--no-cache-prompt"]


def greedy_body(prompt: list[int], adapter: int | None, tokens: int) -> dict[str, Any]:
    # An empty list would mean the server's default adapters.
    lora = {"id": adapter or 0, "scale": float(adapter is not None)}
    greedy = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "ignore_eos": True}
    return {"prompt": prompt, "n_predict": tokens, "lora": [lora], "return_tokens": True, **greedy}


class Server:
    def __init__(self, arguments: list[str]) -> None:
        self._port = int(arguments[arguments.index("--port") + 1])
        # These variables are options too, and could open it to more than loopback.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
        with tempfile.TemporaryFile("w+") as log:
            self.process = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)
            while self.process.poll() is None:
                with suppress(ConnectionError, RuntimeError):
                    self._request("GET", "/health")
                    return
                time.sleep(0.01)
            log.seek(0)
            raise RuntimeError(f"llama-server did not start:\n{log.read()[-2000:]}")

    def complete(self, prompt: list[int], adapter: int | None, tokens: int, **fields: Any) -> Any:
        body = greedy_body(prompt, adapter, tokens)
        wanted = {"response_fields": ["tokens", "completion_probabilities"]}
        return self._request("POST", "/completion", json.dumps(body | wanted | fields))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def _request(self, method: str, path: str, body: str | None = None) -> Any:
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"llama-server answered {response.status}: {response.read()!r}")
            return json.load(response)


class LlamaCpp:
    """llama.cpp as a contender. Each job goes to a server with only its adapters, and with as many
    slots as it can use: it batches only requests that share an adapter."""

    def __init__(self, folders: list[str], dtype: str, context: int, model: str = MODEL) -> None:
        self._files, self._context = convert(folders, dtype, model), context
        self._servers: dict[tuple[int, ...], Server] = {}

    def call(self, method: str, job: Job) -> tuple[Any, float]:
        loaded = sorted({adapter for adapter in job.adapters if adapter is not None})
        server = self._server(max(Counter(job.adapters).values()), loaded)
        scored = method == "generate_with_logprobs"

        def complete(prompt: list[int], adapter: int | None) -> Any:
            index = None if adapter is None else loaded.index(adapter)
            reply = server.complete(prompt, index, job.output_tokens, n_probs=int(scored))
            if scored:
                return reply["tokens"], [at["logprob"] for at in reply["completion_probabilities"]]
            return reply["tokens"]

        start = time.perf_counter()
        with ThreadPoolExecutor(len(job.prompts)) as clients:
            outputs = list(clients.map(complete, job.prompts, job.adapters))
        return outputs, time.perf_counter() - start

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def _server(self, slots: int, adapters: list[int]) -> Server:
        key, (model, files) = (slots, *adapters), self._files
        if key not in self._servers:
            chosen = [files[index] for index in adapters]
            self._servers[key] = Server(command(model, chosen, free_port(), slots, self._context))
        return self._servers[key]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def version() -> str:
    return f"llama.cpp from {(SOURCE / 'ORIGIN').read_text().strip()}"
