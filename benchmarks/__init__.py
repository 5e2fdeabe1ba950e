"""Throughput beside a peer. Run with `make bench`; README.md has the method."""
