"""Triton kernels, in `ops.CudaOps`. The modules that hold no kernel import without Triton."""
