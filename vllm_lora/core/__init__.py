"""The scheduler and the KV blocks. Plain Python over integers: no tensors, no devices."""
