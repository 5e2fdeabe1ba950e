"""The HTTP server. `command` imports none of the web stack until it runs."""
