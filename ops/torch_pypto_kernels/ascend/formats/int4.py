"""Whole numbers from -8 to 7, each stored plus 8."""

from ..pieces.grouped.codes import Codebook

CODEBOOK = Codebook(bits=4, largest=8)
