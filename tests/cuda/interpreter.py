"""With no GPU, importing this turns on Triton's interpreter. Triton reads the switch on import."""

import dataclasses
import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

HAS_TRITON = find_spec("triton") is not None
HAS_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"

CUDA = [pytest.mark.cuda, pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(HAS_GPU, reason="stands in for a GPU")
# The interpreter's bfloat16 products are wrong.
BFLOAT16 = pytest.param(torch.bfloat16, marks=needs_gpu)

if HAS_TRITON and not HAS_GPU:
    from triton.runtime.interpreter import interpreter_builder as builder

    # By default it repeats every integer operation in 64 bits, and then ignores the outcome.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
