"""NVIDIA GPUs: whole, as vGPUs, or as MIG instances."""
