"""vLLM's module path for starting the server."""
