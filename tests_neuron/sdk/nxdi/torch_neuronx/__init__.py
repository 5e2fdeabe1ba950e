"""A stand-in for the one function of torch-neuronx that names the hardware."""
