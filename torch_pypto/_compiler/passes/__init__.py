"""Changing a graph: into canonical ATen, and then into fused ops."""
