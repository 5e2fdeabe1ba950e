"""Tensor parallelism: the engine drives one child process for each rank."""
