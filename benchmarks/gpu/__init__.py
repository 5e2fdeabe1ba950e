"""The GPU benchmark: `python -m benchmarks.gpu`. docs/cuda.md has the method."""
