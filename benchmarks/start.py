"""Time a new process to its first token, beside one that only loads torch and the tokenizer."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import Peft, load_pretrained
from benchmarks.memory import report_memory
from benchmarks.report import print_table
from benchmarks.rounds import TOLERANCE
from benchmarks.workloads import MODEL, SETTINGS, fresh_job, write_adapters

# Each line that these programs print is timed.
_BASELINE = """
import sys
import torch
from transformers import AutoTokenizer
print(0, flush=True)
AutoTokenizer.from_pretrained(sys.argv[1])
print(0, flush=True)
"""
_FIRST_TOKEN = """
import json, sys
from vllm_lora import LLM, SamplingParams
from vllm_lora.lora.request import LoRARequest
settings, prompt, folder = json.loads(sys.argv[1])
llm = LLM(enable_lora=True, **settings)
params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
adapter = LoRARequest("adapter", 1, folder)
[sample] = llm.generate([prompt], params, lora_request=adapter, use_tqdm=False)[0].outputs
print(json.dumps([sample.token_ids, sample.cumulative_logprob]), flush=True)
"""
_STAGES = (
    "Import torch and `AutoTokenizer`",
    "The same, and load the tokenizer",
    "First token, cold compile cache",
    "First token, warm compile cache",
)


def run(rounds: int) -> bool:
    """Also reports memory. Returns whether every first token was PEFT's."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        folders, rng = write_adapters(config, Path(scratch)), random.Random(0)
        prompts = [fresh_job("single", config.vocab_size, rng).prompts[0] for _ in range(rounds)]
        error = _report_start(prompts, folders[0], Path(scratch))
        report_memory(config, folders, rounds)
    if error > TOLERANCE:
        print(f"FAILED: a first token's log-probability is over {TOLERANCE} from PEFT's.")
    return error <= TOLERANCE


def _report_start(prompts: list[list[int]], folder: str, scratch: Path) -> float:
    """A round for each prompt. Returns the largest error."""
    reference = Peft([folder], partial(load_pretrained, "float32"))
    jobs = [json.dumps([SETTINGS, prompt, folder]) for prompt in prompts]
    _timed_lines(_FIRST_TOKEN, jobs[0], {})  # Warms the file cache.
    rounds: list[list[float]] = []
    errors: list[float] = []
    for prompt, job in zip(prompts, jobs, strict=True):
        cache = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=scratch)}
        cold, baseline = _timed_lines(_FIRST_TOKEN, job, cache), _timed_lines(_BASELINE, MODEL, {})
        firsts = cold + _timed_lines(_FIRST_TOKEN, job, cache)
        rounds.append([seconds for seconds, _ in baseline + firsts])
        for _, (tokens, logprob) in firsts:
            errors += [abs(logprob - expected) for [expected] in reference.score(prompt, tokens, 0)]

    def row(stage: int) -> list[str]:
        seconds = statistics.median(times[stage] for times in rounds)
        gaps = [statistics.median(t[stage] - t[base] for t in rounds) for base in (0, 1)]
        cells = [f"{gap:+.1f}" if base < stage else "" for base, gap in enumerate(gaps)]
        return [_STAGES[stage], f"{seconds:.1f}", *cells]

    header = ["From process start", "Seconds", "Over the import", "Over the loaded tokenizer"]
    print_table(header, map(row, range(len(_STAGES))))
    print(f"Largest error of a first token: {max(errors):.4f}\n")
    return max(errors)


def _timed_lines(program: str, argument: str, variables: dict[str, str]) -> list[tuple[float, Any]]:
    """Each line of JSON that a new process prints, after the seconds until it did."""
    # An installed package has its bytecode, so let a checkout keep its own.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    command, start = [sys.executable, "-c", program, argument], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        lines = [(time.perf_counter() - start, json.loads(line)) for line in process.stdout or ()]
    if process.returncode:
        raise RuntimeError(f"A timed process ended with status {process.returncode}.")
    return lines
