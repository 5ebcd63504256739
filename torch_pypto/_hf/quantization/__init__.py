"""Quantised modules, and reading and writing their checkpoints."""
