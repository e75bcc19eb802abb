"""Turns images into tiles for a vision tower, and into tokens of a prompt. There is one file for each kind of tower."""

from sdjax.text.image_processing import gemma4, qwen3_5, smolvlm  # noqa: F401 (`ImageProcessor.load` finds these.)
from sdjax.text.image_processing.processor import ImageProcessor

__all__ = ["ImageProcessor"]
