"""Architectures, the layers they are built from, and their files."""
