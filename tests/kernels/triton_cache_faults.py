"""Compile a kernel for Hopper, with no GPU, under each fault of Triton's cache.

Prints, for each fault and each start after it: whether it compiled, whether the kernel was right,
and how many lines it logged. Run it with TRITON_INTERPRET=0 and a scratch folder as its argument.
"""

import json
import logging.handlers
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from vllm_lora_kernels.cuda import cache

DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "garbage": lambda path: path.write_bytes(b"\xff" * path.stat().st_size),
    "missing": Path.unlink,
}


@triton.jit
def fill(out):
    tl.store(out, 1.0)


def start():
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    source = triton.compiler.ASTSource(fill, {"out": "*fp32"})
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32))
    return not hits[0], (kernel.asm["cubin"], kernel.metadata)


def main(root):
    log = logging.handlers.BufferingHandler(100)
    cache.logger.addHandler(log)
    cache.use_checked_cache()
    triton.knobs.cache.dir = str(root / "cache")
    _, expected = start()

    def two_starts():
        log.flush()
        (first, one), (second, other) = start(), start()
        return {
            "compiled": [first, second],
            "right": one == other == expected,
            "lines": len(log.buffer),
        }

    report = {}
    for name, damage in DAMAGES.items():
        for pattern in "*.cubin", "*.json", "*":
            for path in root.glob(f"cache/*/{pattern}"):
                damage(path)
            report[f"{name} {pattern}"] = two_starts()
    (root / "file").touch()
    triton.knobs.cache.dir = str(root / "file" / "cache")
    report["unwritable"] = two_starts()
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
