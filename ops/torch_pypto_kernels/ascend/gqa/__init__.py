"""Grouped-query attention, the MLP and the LM head."""
