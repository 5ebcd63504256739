"""PyPTO kernels for Ascend A2 and A3.

A family's folder has `spec.py`, and `kernels.py` with a function named for each op. It may use the
families before it. Only the specs, and what they import, can be imported without PyPTO.

The kernels run once, while PyPTO records them. A Python loop or condition is unrolled there; a
`pypto.loop` or `pypto.cond` becomes control flow on the device.
"""
