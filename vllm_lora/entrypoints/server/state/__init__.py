"""What the server keeps on disk: its names, and copies of their adapters. See docs/state.md."""
