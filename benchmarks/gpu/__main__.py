"""Time the LoRA kernels, a decode step and the engine on a GPU. It needs no network."""

import argparse
import os
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.contenders import Engine, Peft, Remote
from benchmarks.gpu.model import llama_3_8b, transformers_twin
from benchmarks.gpu.peers import MAX_ERROR_OVER_PEFT, check_accuracy, compare_throughput
from benchmarks.speculation import compare_speculation, random_cases
from benchmarks.workloads import write_adapters
from vllm_lora_cuda import platform
from vllm_lora_kernels.cuda.gpu import Gpu

PARTS = ("kernels", "decode", "speculation", "peft", "vllm")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=32, help="Use fewer on a card under 80 GB.")
    args = parser.parse_args()
    if min(args.rounds, args.layers) < 1:
        parser.error("--rounds and --layers must be at least 1")
    if problem := platform.CudaPlatform().why_unavailable():
        parser.exit(1, f"This benchmark needs a GPU: {problem}.\n")
    return int(not run(platform.open_gpu(), llama_3_8b(args.layers), args.parts, args.rounds))


def run(gpu: Gpu, config: Any, parts: list[str], rounds: int) -> bool:
    """Run these parts of the GPU benchmark. Returns whether the results were accurate."""
    from benchmarks.gpu.decode import time_decode_steps
    from benchmarks.gpu.kernels import compare_kernels
    from benchmarks.gpu.timing import memory_bandwidth

    bandwidth, is_accurate = memory_bandwidth(gpu, rounds), True
    versions = ", ".join(f"{n} {version(n)}" for n in ("torch", "triton", "transformers", "peft"))
    print(f"{gpu.name}, B = {bandwidth / 1e9:.0f} GB/s, {config.num_hidden_layers} layers")
    print(versions, end="\n\n")
    if "kernels" in parts:
        compare_kernels(gpu, config, bandwidth, rounds)
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        # Just what the workloads need, which leaves the peers room.
        settings = {
            "model": scratch,
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_model_len": 512,
            "max_num_seqs": 32,
        }
        if "speculation" in parts:
            compare_speculation(settings | {"device": "cuda"}, random_cases(config), rounds)
        if set(parts) <= {"kernels", "speculation"}:
            return True
        folders = write_adapters(config, Path(scratch), gpu.device)
        settings |= {"max_loras": len(folders), "max_lora_rank": 16}
        ours = Engine(folders, settings | {"device": "cuda"})
        if "decode" in parts:
            time_decode_steps(ours, config, bandwidth, rounds)
        if "peft" in parts:
            peft = Peft(folders, partial(transformers_twin, config, gpu.device))
            compare_throughput(ours.generate, peft.generate, "PEFT", config, rounds)
            if not (is_accurate := check_accuracy(ours, peft, config)):
                print(f"FAILED: the error is more than {MAX_ERROR_OVER_PEFT} times PEFT's.")
            del peft
        if "vllm" in parts and find_spec("vllm") is None:
            print("vLLM is not installed.")
        elif "vllm" in parts:
            # Its process may start no other, and must not report usage.
            os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
            os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
            total, free, _ = gpu.memory()
            settings["gpu_memory_utilization"] = 0.8 * free / total
            vllm = partial(Remote(Engine, folders, settings, "vllm").call, "generate")
            name = f"vLLM {version('vllm')}"
            compare_throughput(ours.generate, lambda job: vllm(job)[0], name, config, rounds)
    return is_accurate


if __name__ == "__main__":
    sys.exit(main())
