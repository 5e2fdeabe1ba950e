"""A package on vLLM's import path for beam search's results."""
