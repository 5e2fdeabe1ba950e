"""The server as a contender: its own process, and a light streaming client."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import Job

Window = tuple[float, float]  # Its start and end, as in `Reply.times`.
_IDLE_LOADS = 20
_SETTLING_SECONDS = 0.1  # Some steps, so that no gap between tokens spans two windows.


class Load(NamedTuple):
    busy: Window  # From the call to its answer.
    quiet: Window  # As long again, with no load.


@dataclass
class Reply:
    sent: float = 0
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # Of each token.


class Client:
    """An HTTP client with the methods of `Engine`. Each request streams on its own connection."""

    route = "/v1/completions"

    def __init__(self, port: int, key: str = "none") -> None:
        self.port, self._key = port, key

    def generate(self, job: Job) -> list[list[int]]:
        return [reply.token_ids for reply in self.replies(job)]

    def generate_with_logprobs(self, job: Job) -> list[tuple[list[int], list[float]]]:
        return [(reply.token_ids, reply.logprobs) for reply in self.replies(job, logprobs=0)]

    def replies(self, job: Job, **fields: Any) -> list[Reply]:
        replies = [Reply() for _ in job.prompts]
        asyncio.run(self._ask_all(job, replies, fields))
        return replies

    def body(self, prompt: list[int], adapter: int | None, tokens: int) -> dict[str, Any]:
        fields = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        return {"model": f"adapter{adapter}", "prompt": prompt, "return_token_ids": True, **fields}

    def read(self, event: dict[str, Any]) -> tuple[list[int], list[float]]:
        """The tokens and any log-probabilities of a streamed event."""
        [choice] = event["choices"]
        return choice["token_ids"], (choice["logprobs"] or {}).get("token_logprobs", [])

    async def _ask_all(self, job: Job, replies: list[Reply], fields: dict[str, Any]) -> None:
        bodies = [
            self.body(prompt, adapter, job.output_tokens) | fields | {"stream": True}
            for prompt, adapter in zip(job.prompts, job.adapters, strict=True)
        ]
        await asyncio.gather(*map(self._ask, bodies, job.arrivals or [0] * len(bodies), replies))

    async def _ask(self, body: dict[str, Any], delay: float, reply: Reply) -> None:
        await asyncio.sleep(delay)
        reply.sent = time.perf_counter()
        async with self._post(self.route, body) as reader:
            async for line in reader:  # No event is split between chunks.
                if line.startswith(b"data: {"):
                    token_ids, logprobs = self.read(json.loads(line[6:]))
                    reply.token_ids += token_ids
                    reply.logprobs += logprobs
                    reply.times += [time.perf_counter()] * len(token_ids)

    async def tell(self, path: str, body: dict[str, Any] | bytes) -> None:
        async with self._post(path, body) as reader:
            await reader.read()

    @asynccontextmanager
    async def _post(
        self, path: str, body: dict[str, Any] | bytes
    ) -> AsyncIterator[asyncio.StreamReader]:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            writer.write(
                b"POST %s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
                b"Authorization: Bearer %s\r\n"
                b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
                % (path.encode(), self._key.encode(), len(content), content)
            )
            if b" 200 " not in await reader.readline():
                raise RuntimeError(f"{path} failed:\n{(await reader.read()).decode()}")
            yield reader


class Served(Client):
    """vllm-lora's server."""

    def __init__(self, folders: list[str], settings: dict[str, Any], log: Path) -> None:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        flags += ["--port=0", "--enable-lora", "--lora-modules"]
        flags += [f"adapter{index}={folder}" for index, folder in enumerate(folders)]
        with log.open("w") as file:
            command = [sys.executable, "-m", "vllm_lora", "serve", *flags]
            environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
            self._process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
        while not (found := re.search(r"Serving at \S+:(\d+)\n", log.read_text())):
            if self._process.poll() is not None:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        super().__init__(int(found[1]))

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def load_while_idle(self, folders: list[str]) -> list[Load]:
        async def load_all() -> list[Load]:
            return [await self._load(folders, turn) for turn in range(_IDLE_LOADS)]

        return asyncio.run(load_all())

    def load_while_streaming(self, folders: list[str], job: Job) -> tuple[list[Reply], list[Load]]:
        """Load one adapter after another, for as long as all the job's requests are decoding."""
        replies, loads = [Reply() for _ in job.prompts], list[Load]()

        async def stream_and_load() -> None:
            streams = asyncio.create_task(self._ask_all(job, replies, {}))
            while not streams.done():
                if all(reply.times for reply in replies):
                    loads.append(await self._load(folders, len(loads)))
                else:
                    await asyncio.sleep(_SETTLING_SECONDS)
            await streams

        asyncio.run(stream_and_load())
        first_end = min(reply.times[-1] for reply in replies)
        return replies, [load for load in loads if load.quiet[1] < first_end]

    async def _load(self, folders: list[str], turn: int) -> Load:
        """Load an adapter and unload it, which frees its memory."""
        folder = folders[turn % len(folders)]
        await asyncio.sleep(_SETTLING_SECONDS)
        start = time.perf_counter()
        await self.tell("/v1/load_lora_adapter", {"lora_name": "cold", "lora_path": folder})
        end = time.perf_counter()
        await asyncio.sleep(_SETTLING_SECONDS)
        later = time.perf_counter()
        await asyncio.sleep(end - start + _SETTLING_SECONDS)
        await self.tell("/v1/unload_lora_adapter", {"lora_name": "cold"})
        return Load((start, end), (later, later + end - start))
