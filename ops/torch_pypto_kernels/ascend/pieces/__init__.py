"""What the kernels of several families are made of."""
