"""A model of an H200, which runs the CUDA kernels' own machine code on a CPU."""
