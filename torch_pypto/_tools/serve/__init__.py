"""`torch-pypto serve`: transformers' server, around one patched model.

As there, HTTP and text are handled in one process (`api`), and tokens made in another (`engine`).
"""
