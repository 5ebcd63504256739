"""Recognisers, each of one primitive or stage."""
