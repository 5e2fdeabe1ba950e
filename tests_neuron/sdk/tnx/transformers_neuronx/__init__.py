"""A stand-in for Transformers-NeuronX 0.13, with continuous batching and sampling on the host."""

__version__ = "0.13.0"
