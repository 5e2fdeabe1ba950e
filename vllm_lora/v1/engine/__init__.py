"""Import paths of newer vLLM releases."""
