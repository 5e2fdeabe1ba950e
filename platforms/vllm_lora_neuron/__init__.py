"""The AWS Neuron platform: NxD Inference, or Transformers-NeuronX for base models."""
