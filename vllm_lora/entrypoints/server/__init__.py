"""The HTTP server. Its `settings` import none of the web stack, so the command line can use
them."""
