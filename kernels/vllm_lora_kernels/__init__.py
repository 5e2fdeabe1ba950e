"""Kernels behind one `Ops` protocol: `reference` (torch) and `cpu` (Numba)."""
