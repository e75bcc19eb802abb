"""Quantised weights: their one form, rounding to it, and their matrices."""
