"""Rounds of mixed traffic against a server process, and what must hold after each."""
