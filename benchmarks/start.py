"""Time a new process to its first token, beside the peers and one that only does the imports."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.arena import Arena
from benchmarks.contenders import Peft, load_pretrained
from benchmarks.memory import report_memory
from benchmarks.peers import llama_cpp, vllm_cpu
from benchmarks.peers.lineup import Peer
from benchmarks.report import print_table
from benchmarks.rounds import TOLERANCE
from benchmarks.workloads import MODEL, SETTINGS, Job

# Each line that these programs print is timed.
_BASELINE = """
import sys
import torch
print(0, flush=True)
from transformers import AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1])
print(0, flush=True)
"""
_FIRST_TOKEN = """
import json, sys
from vllm_lora import LLM, SamplingParams
from vllm_lora.lora.request import LoRARequest
settings, prompt, folder = json.loads(sys.argv[1])
llm = LLM(**settings)
params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
adapter = LoRARequest("adapter", 1, folder)
[sample] = llm.generate([prompt], params, lora_request=adapter, use_tqdm=False)[0].outputs
print(json.dumps([sample.token_ids, sample.cumulative_logprob]), flush=True)
"""
_PEFT_FIRST_TOKEN = """
import json, sys
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
(name, dtype), prompt, folder = json.loads(sys.argv[1])
AutoTokenizer.from_pretrained(name)
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype=dtype), folder)
with torch.inference_mode():
    print(model(torch.tensor([prompt]), logits_to_keep=1).logits.argmax().item(), flush=True)
"""
_STAGES = (
    "Import torch",
    "The same, and load the tokenizer with transformers",
    "First token, cold compile cache",
    "First token, warm compile cache",
)


def run(arena: Arena) -> bool:
    """Report start-up time and memory. Returns whether every first token was PEFT's."""
    prompts = [arena.fresh_job("single").prompts[0] for _ in range(arena.rounds)]
    with tempfile.TemporaryDirectory() as scratch:
        error = _report_start(prompts, arena.folders[0], arena.peers, Path(scratch))
    report_memory(arena.config, arena.folders, arena.rounds)
    if error > TOLERANCE:
        print(f"FAILED: a first token's log-probability is over {TOLERANCE} from PEFT's.")
    return error <= TOLERANCE


def _report_start(
    prompts: list[list[int]], folder: str, peers: Sequence[Peer], scratch: Path
) -> float:
    """Time start-up, a round for each prompt. Returns the largest error."""
    reference = Peft([folder], partial(load_pretrained, "float32"))
    jobs = [json.dumps([SETTINGS | {"enable_lora": True}, prompt, folder]) for prompt in prompts]
    _timed_lines(_FIRST_TOKEN, jobs[0], {})  # Warms the file cache.
    for peer in peers:
        _peer_seconds(peer, prompts[0], folder)
    stages = [*_STAGES, *(f"First token of {peer.name}" for peer in peers)]
    rounds: list[list[float]] = []
    errors: list[float] = []
    for prompt, job in zip(prompts, jobs, strict=True):
        cache = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=scratch)}
        cold, baseline = _timed_lines(_FIRST_TOKEN, job, cache), _timed_lines(_BASELINE, MODEL, {})
        firsts = cold + _timed_lines(_FIRST_TOKEN, job, cache)
        rounds.append([seconds for seconds, _ in baseline + firsts])
        rounds[-1] += [_peer_seconds(peer, prompt, folder) for peer in peers]
        for _, (tokens, logprob) in firsts:
            errors += [abs(logprob - expected) for [expected] in reference.score(prompt, tokens, 0)]

    def row(stage: int) -> list[str]:
        seconds = statistics.median(times[stage] for times in rounds)
        gaps = [statistics.median(t[stage] - t[base] for t in rounds) for base in (0, 1)]
        cells = [f"{gap:+.1f}" if base < stage else "" for base, gap in enumerate(gaps)]
        return [stages[stage], f"{seconds:.1f}", *cells]

    header = ["From process start", "Seconds", "Over the import", "Over the loaded tokenizer"]
    print_table(header, map(row, range(len(stages))))
    print(f"Largest error of a first token: {max(errors):.4f}\n")
    return max(errors)


def _peer_seconds(peer: Peer, prompt: list[int], folder: str) -> float:
    if peer.engine == "llama.cpp":  # Its files are converted beforehand.
        with closing(llama_cpp.LlamaCpp([folder], peer.dtype, len(prompt) + 2)) as server:
            start = time.perf_counter()
            server.call("generate", Job([prompt], [0], 1))
            return time.perf_counter() - start
    if peer.engine == "PEFT":
        job = json.dumps([[MODEL, peer.dtype], prompt, folder])
        return _timed_lines(_PEFT_FIRST_TOKEN, job, {})[0][0]
    cache = {"kv_cache_memory_bytes": SETTINGS["kv_cache_memory_bytes"]}
    job = json.dumps([vllm_cpu.settings(peer.dtype, [folder]) | cache, prompt, folder])
    program, variables = _FIRST_TOKEN.replace("vllm_lora", "vllm"), vllm_cpu.environment()
    variables["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    return _timed_lines(program, job, variables, str(vllm_cpu.PYTHON))[0][0]


def _timed_lines(
    program: str, argument: str, variables: dict[str, str], python: str = sys.executable
) -> list[tuple[float, Any]]:
    """Each line of JSON that a new process prints, after the seconds until it did."""
    # An installed package has its bytecode, so let a checkout keep its own.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    command, start = [python, "-c", program, argument], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
    if process.returncode:
        raise RuntimeError(f"A timed process ended with status {process.returncode}.")
    return [(seconds, json.loads(line)) for seconds, line in lines]
