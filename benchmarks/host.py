"""Time `LLMEngine.step()` with a worker that returns at once: scheduling, text and outputs."""

import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from transformers import AutoConfig

from benchmarks.report import processor
from benchmarks.workloads import MODEL, PROMPT_TOKENS, write_adapters
from vllm_lora import EngineArgs, LLMEngine, SamplingParams
from vllm_lora.lora.request import LoRARequest
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora.sampling_params import RequestOutputKind
from vllm_lora.step import SequenceResult, Step

_STREAMS, _OUTPUT_TOKENS = 256, 256


def step_seconds(folders: list[str]) -> list[float]:
    """The times of the steps in which every stream decodes."""
    arguments = EngineArgs(MODEL, device="cpu", load_format="dummy", enable_lora=True)
    engine, rng, seconds = LLMEngine.from_engine_args(arguments), random.Random(0), []
    words = engine.get_tokenizer().encode(Path(__file__).read_text())
    params = SamplingParams(max_tokens=_OUTPUT_TOKENS, output_kind=RequestOutputKind.DELTA)
    for index, folder in enumerate(folders):
        adapter = LoRARequest(str(index), index, folder)
        engine.add_request(str(index), rng.choices(words, k=PROMPT_TOKENS), params, None, adapter)

    def answer(_: ModelRunner, step: Step, adapters: object) -> dict[int, SequenceResult]:
        sampled = (sequence for sequence in step.sequences if sequence.samples)
        return {
            s.sequence_id: SequenceResult([words[(s.sequence_id + s.stop) % len(words)]])
            for s in sampled
        }

    with patch.object(ModelRunner, "run", answer):
        while engine.has_unfinished_requests():
            start = time.perf_counter()
            if len(engine.step()) == len(folders):
                seconds.append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        config, modules = AutoConfig.from_pretrained(MODEL), ["self_attn.q_proj"]
        adapters = write_adapters(config, Path(scratch), ranks=[4] * _STREAMS, modules=modules)
        cuts = statistics.quantiles(step_seconds(adapters), n=100)
    print(f"{processor()}: {_STREAMS} streams on as many adapters")
    print(f"ms a step: median {1000 * cuts[49]:.2f}, p99 {1000 * cuts[98]:.2f}")
