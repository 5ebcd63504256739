"""Seeded inputs for any op, laid out to expose indexing mistakes."""
