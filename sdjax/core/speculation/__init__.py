"""Decides how much to speculate. No JAX."""
