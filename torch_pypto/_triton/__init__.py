"""From an op's arguments to launches of the Triton kernels."""
