"""The engines that are compared. In a `Remote` process, an engine's memory is its own."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

from benchmarks.workloads import MODEL, Job


class Contender(Protocol):
    def call(self, method: str, job: Job, /) -> tuple[Any, float]:
        """The result of `generate` or `generate_with_logprobs`, and the seconds that it took."""

    def close(self) -> None: ...


class Engine:
    """vllm-lora, or vLLM through the same calls."""

    def __init__(
        self, folders: list[str], settings: dict[str, Any], package: str = "vllm_lora"
    ) -> None:
        self._package = import_module(package)
        self.llm = self._package.LLM(**{"enable_lora": True} | settings)
        request = import_module(f"{package}.lora.request").LoRARequest
        self._search_params = import_module(f"{package}.sampling_params").BeamSearchParams
        self._adapters = [request(path, i, path) for i, path in enumerate(folders, 1)]

    def generate(self, job: Job) -> list[list[int]]:
        return [tokens for tokens, _ in self._run(job, logprobs=None)]

    def generate_with_logprobs(self, job: Job) -> list[tuple[list[int], list[float]]]:
        return [
            (tokens, [at[token].logprob for token, at in zip(tokens, logprobs, strict=True)])
            for tokens, logprobs in self._run(job, logprobs=0)
        ]

    def requests(self, job: Job) -> tuple[list[Any], list[Any]]:
        """The prompts and their adapters."""
        adapters = [None if index is None else self._adapters[index] for index in job.adapters]
        return [{"prompt_token_ids": prompt} for prompt in job.prompts], adapters

    def params(self, job: Job, **fields: Any) -> Any:
        shared = {"temperature": 0, "max_tokens": job.output_tokens, "ignore_eos": True}
        if job.beam_width > 1:
            return self._search_params(beam_width=job.beam_width, **shared)
        return self._package.SamplingParams(**shared | fields)

    def _run(self, job: Job, logprobs: int | None) -> list[tuple[list[int], Any]]:
        (prompts, adapters), params = self.requests(job), self.params(job, logprobs=logprobs)
        if job.beam_width > 1:
            beams = [
                found.sequences[0] for found in self.llm.beam_search(prompts, params, adapters)
            ]
            return [(beam.tokens[len(job.prompts[0]) :], beam.logprobs) for beam in beams]
        outputs = self.llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        return [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]


def load_pretrained(dtype: str, model: str = MODEL) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


class Peft:
    """PEFT as a contender, in its fastest way for each batch: a bare model for no adapter or for
    one, whose weights are merged beforehand, and `adapter_names` for several."""

    def __init__(self, folders: list[str], load_base: Callable[[], Any]) -> None:
        from peft import PeftModel

        self._load_first = lambda: PeftModel.from_pretrained(load_base(), folders[0])
        options = {"autocast_adapter_dtype": False, "low_cpu_mem_usage": True}
        self._mixed = PeftModel.from_pretrained(load_base(), folders[0], _name(0), **options)
        for index, folder in enumerate(folders[1:], 1):
            self._mixed.load_adapter(folder, _name(index), **options)
        self._mixed.eval()

    @cached_property
    def _merged(self) -> Any:
        """Made by the warm-up, so that a model that only scores takes half the memory."""
        return self._load_first().merge_and_unload()

    def widen(self) -> None:
        """Switch `score` to float32. That leaves no room to `generate`."""
        vars(self).pop("_merged", None)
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
                num_beams=job.beam_width,
                max_new_tokens=job.output_tokens,
                eos_token_id=None,
                **options,
            )
        return tokens[:, prompts.shape[1] :].tolist()

    def generate_with_logprobs(self, job: Job) -> list[tuple[list[int], list[float]]]:
        requests = zip(job.prompts, self.generate(job), job.adapters, strict=True)
        return [(request[1], self.score(*request)[0]) for request in requests]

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

    def __init__(
        self, contender: type, *arguments: Any, environment: dict[str, str] | None = None
    ) -> None:
        self._pipe, child_end = multiprocessing.Pipe()
        with child_end:
            self._start(child_end, environment or {})
        self._pipe.send((contender, arguments))
        self.peak_resident_bytes = self._pipe.recv()

    def _start(self, child_end: Connection, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._process: Any = context.Process(target=serve, args=(child_end,), daemon=True)
        with mock.patch.dict(os.environ, environment):
            self._process.start()

    def call(self, method: str, *arguments: Any) -> tuple[Any, float]:
        self._pipe.send((method, arguments))
        result, seconds, self.peak_resident_bytes = self._pipe.recv()
        return result, seconds

    def forget_peak(self) -> None:
        """Reset the peak resident size, so that loading hides no later one. Linux only."""
        if sys.platform == "linux":
            Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def serve(pipe: Connection) -> None:
    contender, arguments = pipe.recv()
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
