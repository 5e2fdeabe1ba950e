"""Front doors: `LLM` and the command line."""
