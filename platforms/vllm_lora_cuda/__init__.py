"""The CUDA platform. It can say what is missing; it cannot run a model."""
