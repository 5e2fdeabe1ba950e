"""Input processing: from a prompt and its parameters to a checked `Request`."""
