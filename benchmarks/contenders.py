"""The engines that are compared. Each lives in a process of its own, so memory is its own too."""

import multiprocessing
import resource
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.workloads import MODEL, OUTPUT_TOKENS, Job

KV_CACHE_BYTES = 256 * 2**20


class Ours:
    """Default settings, but for the size of the KV cache."""

    def __init__(self, folders: list[str]) -> None:
        from vllm_lora import LLM
        from vllm_lora.lora.request import LoRARequest

        self._llm = LLM(MODEL, enable_lora=True, device="cpu", kv_cache_memory_bytes=KV_CACHE_BYTES)
        self._adapters = [LoRARequest(path, i, path) for i, path in enumerate(folders, 1)]

    def generate(self, job: Job) -> list[list[int]]:
        return [sample.token_ids for sample in self._run(job, logprobs=None)]

    def generate_with_logprobs(self, job: Job) -> list[tuple[list[int], list[float]]]:
        return [
            (s.token_ids, [at[t].logprob for t, at in zip(s.token_ids, s.logprobs, strict=True)])
            for s in self._run(job, logprobs=0)
        ]

    def _run(self, job: Job, logprobs: int | None) -> list[Any]:
        from vllm_lora import SamplingParams

        outputs = self._llm.generate(
            job.prompts,
            SamplingParams(
                temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True, logprobs=logprobs
            ),
            lora_request=[
                None if index is None else self._adapters[index] for index in job.adapters
            ],
            use_tqdm=False,
        )
        return [output.outputs[0] for output in outputs]


class Peft:
    """The fastest way that PEFT has for each batch: the bare model for no adapter, weights merged
    beforehand for one, and `adapter_names` for several."""

    def __init__(self, folders: list[str], dtype: str) -> None:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        def base() -> Any:
            return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

        self._base = base()
        self._merged = PeftModel.from_pretrained(base(), folders[0]).merge_and_unload()
        self._mixed = PeftModel.from_pretrained(
            base(), folders[0], _name(0), autocast_adapter_dtype=False
        )
        for index, folder in enumerate(folders[1:], 1):
            self._mixed.load_adapter(folder, _name(index), autocast_adapter_dtype=False)
        self._mixed.eval()

    def generate(self, job: Job) -> list[list[int]]:
        import torch

        model, options = self._mixed, {"adapter_names": [_name(index) for index in job.adapters]}
        if set(job.adapters) in ({None}, {0}):
            model, options = (self._base if job.adapters[0] is None else self._merged), {}
        prompts = torch.tensor(job.prompts)
        with torch.inference_mode():
            tokens = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                max_new_tokens=OUTPUT_TOKENS,
                eos_token_id=None,
                **options,
            )
        return tokens[:, prompts.shape[1] :].tolist()

    def score(self, prompt: list[int], output: list[int], adapter: int | None) -> Any:
        """The log-probability of each output token, and of the likeliest token in its place."""
        import torch

        if adapter is not None:
            self._mixed.set_adapter(_name(adapter))
        model = self._base if adapter is None else self._mixed
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits
        logprobs = logits[0].log_softmax(-1)
        return logprobs[range(len(output)), output].tolist(), logprobs.amax(-1).tolist()


def _name(adapter: int | None) -> str:
    # Not a bare number, which PEFT would confuse with a layer's.
    return f"adapter{adapter}"


class Remote:
    """A contender in a child process. `call` returns the result and the seconds it took there."""

    def __init__(self, contender: type, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_end = context.Pipe()
        context.Process(target=_serve, args=(child_end, contender, arguments), daemon=True).start()
        child_end.close()
        self.peak_resident_bytes = self._pipe.recv()

    def call(self, method: str, *arguments: Any) -> tuple[Any, float]:
        self._pipe.send((method, arguments))
        result, seconds, self.peak_resident_bytes = self._pipe.recv()
        return result, seconds


def _serve(pipe: Connection, contender: type, arguments: tuple[Any, ...]) -> None:
    instance = contender(*arguments)
    pipe.send(_peak_resident_bytes())
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:  # The benchmark is over.
            return
        start = time.perf_counter()
        result = getattr(instance, method)(*arguments)
        pipe.send((result, time.perf_counter() - start, _peak_resident_bytes()))


def _peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would include the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
