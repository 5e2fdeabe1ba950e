"""The server as a contender: its own process, and a light streaming client."""

import asyncio
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.workloads import Job


@dataclass
class Reply:
    sent: float
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # Of each token.


class Served:
    """Has the methods of `Engine`. Every request streams, on a connection of its own."""

    def __init__(self, folders: list[str], settings: dict[str, Any], log: Path) -> None:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        flags += ["--port=0", "--enable-lora", "--lora-modules"]
        flags += [f"adapter{index}={folder}" for index, folder in enumerate(folders)]
        with log.open("w") as file:
            command = [sys.executable, "-m", "vllm_lora", "serve", *flags]
            self._process = subprocess.Popen(command, stdout=file, stderr=file)
        while not (found := re.search(r"Serving at \S+:(\d+)\n", log.read_text())):
            if self._process.poll() is not None:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        self._port = int(found[1])

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def generate(self, job: Job) -> list[list[int]]:
        return [reply.token_ids for reply in self.replies(job)]

    def generate_with_logprobs(self, job: Job) -> list[tuple[list[int], list[float]]]:
        return [(reply.token_ids, reply.logprobs) for reply in self.replies(job, logprobs=0)]

    def replies(self, job: Job, **fields: Any) -> list[Reply]:
        fields |= {"temperature": 0, "max_tokens": job.output_tokens, "ignore_eos": True}
        fields |= {"stream": True, "return_token_ids": True}
        bodies = [
            {"model": f"adapter{adapter}", "prompt": prompt, **fields}
            for prompt, adapter in zip(job.prompts, job.adapters, strict=True)
        ]

        async def ask_all() -> list[Reply]:
            return await asyncio.gather(*map(self._ask, bodies, job.arrivals or [0] * len(bodies)))

        return asyncio.run(ask_all())

    async def _ask(self, body: dict[str, Any], delay: float) -> Reply:
        await asyncio.sleep(delay)
        reply, content = Reply(time.perf_counter()), json.dumps(body).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
            % (len(content), content)
        )
        async for line in reader:  # No event is split between chunks.
            if line.startswith(b"data: {"):
                [choice] = json.loads(line[6:])["choices"]
                reply.token_ids += choice["token_ids"]
                reply.logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
                reply.times += [time.perf_counter()] * len(choice["token_ids"])
        writer.close()
        return reply
