"""The Triton kernels: one source for CUDA and triton-ascend.

They keep to Triton 3.2's language, which is triton-ascend's. Every access is a strided block from
a scalar address, masked at its far end only, since Ascend moves anything else element by element.
Tensors are contiguous unless their strides are passed, and an optional one may be None.
"""
