"""Command-line flags, and vLLM's spellings of the engine's arguments."""
