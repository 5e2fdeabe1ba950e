"""Packing: from a checked adapter to the buffer that kernels and layers read."""
