"""Builds a Decoder from a checkpoint, one tensor at a time, or from random numbers."""

import dataclasses
import logging
import os
from typing import Any

import jax
import numpy as np

from sdjax.config import PREQUANTIZED, rounding_of
from sdjax.models.config import DecoderConfig
from sdjax.models.decoder import Decoder, SharedWeights
from sdjax.models.layers.decoder_layer import make_layers
from sdjax.models.layers.shortlist import ShortlistSpec
from sdjax.models.layers.weights import WeightSource
from sdjax.models.loading.checkpoint import PICKLES, Checkpoint
from sdjax.models.loading.kernel_check import with_checked_kernels
from sdjax.models.loading.saving import Origin
from sdjax.models.loading.tensor_names import with_body_prefix
from sdjax.models.loading.tensors import SHAPES_ONLY, Tensors, open_tensors
from sdjax.ops.backend import Backend, choose_backend
from sdjax.ops.quant.block_weights import BITS, Blocks, Weight, each_array, form_of

logger = logging.getLogger(__name__)


def load_model(
    model: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    revision: str | None = None,
    load_format: str = "auto",
    kernels: str = "auto",
    quantization: str | None = None,
) -> Decoder:
    """Loads a checkpoint onto JAX's default device.

        model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", kernels="reference")
        logits = model(np.array([[1, 2, 3]]))

    Args:
        model: A folder, a hub id, or a GGUF file.
        dtype: The weights' type. "auto" is the checkpoint's own, but float16 on a GPU that has no bfloat16.
        revision: A branch, tag or commit on the hub.
        load_format: "auto", "safetensors", "gguf", or "dummy" for random weights.
        kernels: The back end, as for `LLM`. Gradients on CPU need "reference".
        quantization: What to round the matrices to as they load, as for `LLM`.
    """
    checkpoint = Checkpoint(model, revision)
    config = checkpoint.config()
    config = dataclasses.replace(config, suppressed_tokens=checkpoint.suppressed_tokens(config.vocab_size))
    backend = choose_backend(kernels)
    dtype = choose_dtype(dtype, config, backend)
    rounding = rounding_for(quantization, checkpoint)
    decoder = load_decoder(checkpoint, config, dtype, backend, load_format, rounding)
    decoder.origin = Origin(checkpoint)
    return decoder


def choose_dtype(option: Any, config: DecoderConfig, backend: Backend) -> np.dtype:
    """Resolves the `dtype` option for this backend. On a GPU before Ampere, one log line says how the model runs."""
    dtype = config.resolve_dtype(option)
    if not backend.before_ampere:
        return dtype
    if dtype.name == "bfloat16" and isinstance(option, str) and option == "auto":
        dtype = config.resolve_dtype(half_dtype(config, backend))
    advice = ""
    if dtype.name == "bfloat16":
        risk = ", but this model may overflow in it" if config.overflows_float16 else ""
        advice = f'; dtype="float16" is several times faster{risk}'
    logger.warning(
        "A GPU below compute capability 8.0 has no bfloat16 arithmetic and no Triton kernels. "
        "The model runs in %s on the %s kernels%s.",
        *(dtype, backend.kernels, advice),
    )
    return dtype


def half_dtype(config: DecoderConfig, backend: Backend) -> str:
    """Returns the name of the 16-bit type that suits this model on this backend."""
    return "float16" if backend.before_ampere and not config.overflows_float16 else "bfloat16"


def rounding_for(quantization: Any, checkpoint: Checkpoint) -> str | None:
    """Returns what to round a checkpoint's floats to. vLLM's users also name the method of a pre-quantised one, which
    sdjax finds by itself.
    """
    if quantization in PREQUANTIZED and checkpoint.is_prequantized:
        return None
    return rounding_of(quantization)


def rounding_like(checkpoint: Checkpoint, config: DecoderConfig, quantization: Any, backend: Backend) -> str | None:
    """Returns the rounding that matches a model's layers in width, be they stored quantised or rounded at load.

    It is None for floats. No weights are fetched.
    """
    rounding = rounding_for(quantization, checkpoint)
    if not checkpoint.is_prequantized:
        return rounding
    tensors = open_tensors(checkpoint, SHAPES_ONLY)
    bits = []

    def read(name: str, shape: tuple[int, ...]) -> Weight:
        weight = tensors.read(name, shape)
        if isinstance(weight, Blocks):
            bits.append(BITS[weight.encoding])
        return weight

    middle = config.num_layers // 2  # The first and the last layers are often kept wider.
    source = WeightSource(read, np.dtype(np.float32), backend.unsharded, "model.", load_format=SHAPES_ONLY)
    make_layers(config.with_layers(config.layers[: middle + 1]), source, first=middle)
    if not bits:
        return rounding
    return "int4" if min(bits) < 8 else "int8"


def load_decoder(
    checkpoint: Checkpoint,
    config: DecoderConfig,
    dtype: np.dtype,
    backend: Backend,
    load_format: str,
    rounding: str | None = None,
    shortlist: ShortlistSpec | None = None,
    saves_memory: bool = False,
) -> Decoder:
    """Builds the config's model from the checkpoint's tensors, and checks the kernels that it uses."""
    tensors = open_decoder_tensors(checkpoint, config, load_format)
    config = _untied_if_apart(config, tensors)
    source = WeightSource(
        tensors.read, dtype, backend, rounding=rounding, load_format=load_format, saves_memory=saves_memory
    )
    model = (config.decoder or Decoder)(config, source)
    if shortlist:
        model.add_shortlist(source, shortlist)
    tensors.check_all_read()
    if rounding and not source.abstract and model.prequantized_tensors():
        logger.warning("%s is quantised already, so only its other matrices are rounded to %s", checkpoint, rounding)
    return model if source.abstract else with_checked_kernels(model)


def with_shortlist(
    model: Decoder, checkpoint: Checkpoint, load_format: str, rounding: str | None, shortlist: ShortlistSpec | None
) -> Decoder:
    """Returns a model with the arrays of one that has no shortlist, and with this one, which is read now."""
    twin = jax.tree.map(lambda array: array, model)
    if shortlist:
        read = open_decoder_tensors(checkpoint, model.config, load_format).read
        source = WeightSource(
            read,
            model.dtype,
            model.backend,
            rounding=rounding,
            load_format=load_format,
            saves_memory=model.saves_memory,
        )
        twin.add_shortlist(source, shortlist)
    return twin


def load_shared(
    checkpoint: Checkpoint,
    dtype: np.dtype,
    backend: Backend,
    load_format: str,
    rounding: str | None = None,
    shortlist: ShortlistSpec | None = None,
) -> SharedWeights:
    """Reads what a drafter may borrow of a model, as `load_decoder` would hold it, and none of its layers."""
    config = checkpoint.config()
    tensors = open_decoder_tensors(checkpoint, config, load_format)
    source = WeightSource(tensors.read, dtype, backend, rounding=rounding, load_format=load_format)
    model = Decoder(_untied_if_apart(config, tensors).with_layers([]), source)
    if shortlist:
        model.add_shortlist(source, shortlist)
    return model.shared


def _untied_if_apart(config: DecoderConfig, tensors: Tensors) -> DecoderConfig:
    """Returns the config untied if the checkpoint has a head of its own. That outranks the flag, as in transformers."""
    if not config.tied or not tensors.has("lm_head.weight", False):
        return config
    shape = (config.vocab_size, config.hidden_size)
    is_same = _are_equal(tensors.read("lm_head.weight", shape), tensors.read("model.embed_tokens.weight", shape))
    return config if is_same else dataclasses.replace(config, tied=False)


def open_decoder_tensors(checkpoint: Checkpoint, config: DecoderConfig, load_format: str) -> Tensors:
    """Returns a language model's tensors. Of two that are tied, a tool may have kept either."""

    def opened(aliases: dict[str, str]) -> Tensors:
        def rename(name: str) -> str | None:
            return aliases.get(name) or config.rename(with_body_prefix(name))

        return open_tensors(checkpoint, load_format, rename, () if load_format == "safetensors" else PICKLES)

    tensors, embedding = opened({}), "model.embed_tokens.weight"
    return opened({"lm_head.weight": embedding}) if config.tied and not tensors.has(embedding, True) else tensors


def _are_equal(first: Weight, second: Weight) -> bool:
    return form_of(first) == form_of(second) and jax.tree.all(each_array(np.array_equal, first, second))
