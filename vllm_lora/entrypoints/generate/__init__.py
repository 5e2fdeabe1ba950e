"""Exists for newer vLLM's import path."""
