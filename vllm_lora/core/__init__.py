"""What runs in each step. Plain Python over integers: no tensors, no devices."""
