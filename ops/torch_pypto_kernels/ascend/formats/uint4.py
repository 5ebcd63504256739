"""Whole numbers from 0 to 15, less their group's zero."""

from ..pieces.grouped.codes import Codebook

CODEBOOK = Codebook(bits=4, largest=8, has_zero=True)
