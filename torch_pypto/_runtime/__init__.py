"""Choosing an executor, running a list of ops, graph replay, events and refusals."""
