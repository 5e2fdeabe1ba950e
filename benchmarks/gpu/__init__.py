"""The GPU benchmark: `python -m benchmarks.gpu`. benchmarks/README.md has the method."""
