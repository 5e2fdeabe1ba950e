"""Front doors: `LLM`, the command line and the HTTP server."""
