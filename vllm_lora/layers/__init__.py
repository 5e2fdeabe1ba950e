"""The layers that every architecture is built from. Adapters are applied here and nowhere else."""
