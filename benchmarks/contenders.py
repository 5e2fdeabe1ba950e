"""The engines that are compared. In a `Remote` process, an engine's memory is its own."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.workloads import MODEL, Job


class Engine:
    """vllm-lora, or vLLM through the same calls."""

    def __init__(
        self, folders: list[str], settings: dict[str, Any], package: str = "vllm_lora"
    ) -> None:
        self._package = import_module(package)
        self.llm = self._package.LLM(enable_lora=True, **settings)
        request = import_module(f"{package}.lora.request").LoRARequest
        self._adapters = [request(path, i, path) for i, path in enumerate(folders, 1)]

    def generate(self, job: Job) -> list[list[int]]:
        return [sample.token_ids for sample in self._run(job, logprobs=None)]

    def generate_with_logprobs(self, job: Job) -> list[tuple[list[int], list[float]]]:
        return [
            (s.token_ids, [at[t].logprob for t, at in zip(s.token_ids, s.logprobs, strict=True)])
            for s in self._run(job, logprobs=0)
        ]

    def arguments(self, job: Job, logprobs: int | None = None) -> dict[str, Any]:
        """For `LLM.generate`."""
        return {
            "prompts": [{"prompt_token_ids": prompt} for prompt in job.prompts],
            "sampling_params": self._package.SamplingParams(
                temperature=0, max_tokens=job.output_tokens, ignore_eos=True, logprobs=logprobs
            ),
            "lora_request": [None if i is None else self._adapters[i] for i in job.adapters],
            "use_tqdm": False,
        }

    def _run(self, job: Job, logprobs: int | None) -> list[Any]:
        return [output.outputs[0] for output in self.llm.generate(**self.arguments(job, logprobs))]


def load_pretrained(dtype: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


class Peft:
    """The fastest way that PEFT has for each batch: a bare model for no adapter or for one, whose
    weights are merged beforehand, and `adapter_names` for several."""

    def __init__(self, folders: list[str], load_base: Callable[[], Any]) -> None:
        from peft import PeftModel

        self._merged = PeftModel.from_pretrained(load_base(), folders[0]).merge_and_unload()
        options = {"autocast_adapter_dtype": False, "low_cpu_mem_usage": True}
        self._mixed = PeftModel.from_pretrained(load_base(), folders[0], _name(0), **options)
        for index, folder in enumerate(folders[1:], 1):
            self._mixed.load_adapter(folder, _name(index), **options)
        self._mixed.eval()

    def widen(self) -> None:
        """From here on `score` is in float32, and there is no room to `generate`."""
        del self._merged
        self._mixed.float()

    def generate(self, job: Job) -> list[list[int]]:
        import torch

        model, options = self._mixed, {"adapter_names": [_name(index) for index in job.adapters]}
        if set(job.adapters) in ({None}, {0}):
            model, options = self._merged, {}
        prompts = torch.tensor(job.prompts, device=model.device)
        with torch.inference_mode():
            tokens = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                max_new_tokens=job.output_tokens,
                eos_token_id=None,
                **options,
            )
        return tokens[:, prompts.shape[1] :].tolist()

    def score(self, prompt: list[int], output: list[int], adapter: int | None) -> Any:
        """The log-probability of each output token, and of the likeliest token in its place."""
        import torch

        if adapter is not None:
            self._mixed.set_adapter(_name(adapter))
        tokens = torch.tensor([prompt + output[:-1]], device=self._mixed.device)
        with torch.no_grad(), self._mixed.disable_adapter() if adapter is None else nullcontext():
            logits = self._mixed(tokens, logits_to_keep=len(output)).logits
        logprobs = logits[0].float().log_softmax(-1)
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
