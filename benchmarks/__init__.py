"""Times each op beside plain JAX, PyTorch and the memory floor: `python -m benchmarks`."""
