"""PyPTO kernels for Ascend A2 and A3.

These functions run once, while PyPTO records them. A Python loop or condition is unrolled there; a
`pypto.loop` or `pypto.cond` becomes control flow on the device.
"""
