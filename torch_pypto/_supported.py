"""Refuses a torch that is too old. pip is not asked to, as it would replace the one of a CANN."""

import torch

if torch.__version__ < "2.9.0a0":
    raise ImportError(f"torch_pypto needs torch 2.9 or later, and this is {torch.__version__}")
