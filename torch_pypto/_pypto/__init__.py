"""The bridge from ops to PyPTO kernels, shared by `ascend`, `sim` and the cost model."""
