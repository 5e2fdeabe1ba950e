"""Kernels behind one `Ops` protocol: `reference` (torch), `cpu` (Numba) and `cuda` (Triton)."""
