"""Find, read, check and cache adapters."""
