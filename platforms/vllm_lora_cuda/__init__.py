"""The CUDA platform."""
