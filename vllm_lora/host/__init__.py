"""The host process: its memory, its OpenMP threads and its garbage collector."""
