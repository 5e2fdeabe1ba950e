"""Throughput beside a peer. Run with `make bench`; docs/performance.md has the method."""
