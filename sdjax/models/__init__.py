"""The Llama-like decoder as Flax NNX modules, and checkpoint loading."""

from sdjax.models.config import DecoderConfig
from sdjax.models.decoder import Decoder
from sdjax.models.loading.checkpoint import Checkpoint
from sdjax.models.loading.loader import load_model

__all__ = ["Checkpoint", "Decoder", "DecoderConfig", "load_model"]
