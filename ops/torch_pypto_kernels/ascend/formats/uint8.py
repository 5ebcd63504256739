"""Whole numbers from 0 to 255, less their group's zero."""

from ..pieces.grouped.codes import Codebook

CODEBOOK = Codebook(bits=8, largest=128, has_zero=True)
