"""PEFT's saved format: read an adapter's files, and check them against the model."""
