"""GGUF's types of tensors. Each quantised one is rearranged into `Blocks`, and no value changes.

A decoder gets the fields of some blocks, each as [rows, blocks, ...]. `d` and `m` are float16 factors.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdjax.models.loading.gguf import lattices
from sdjax.models.loading.gguf.header import TensorInfo
from sdjax.ops.quant.block_weights import Blocks, Weight, concatenate, reshaped, unpack_plane, whole_row

logger = logging.getLogger(__name__)

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_AT_ONCE = 2**20  # This many weights are rearranged at a time, within the processor's caches.

_Fields = dict[str, np.ndarray]


def read_tensor(tensor: TensorInfo) -> Weight:
    """Returns a tensor as floats, or as `Blocks` if it is quantised."""
    rows = tensor.mapped()
    if tensor.kind in FLOATS:
        return np.require(rows.view(FLOATS[tensor.kind]).reshape(tensor.shape), requirements="A")
    if tensor.kind not in _QUANTIZED:
        return _decoded_by_package(rows, tensor.kind).reshape(tensor.shape)
    sizes, decode = _QUANTIZED[tensor.kind]
    layout = np.dtype([(name, np.uint8, (size,)) for name, size in sizes.items()])
    step, pieces = max(1, _AT_ONCE // tensor.shape[-1]), []
    for start in range(0, len(rows), step):
        blocks = rows[start : start + step].view(layout)
        fields = {name: np.ascontiguousarray(blocks[name]).reshape(len(blocks), -1) for name in sizes}
        for name in fields.keys() & {"d", "m"}:
            fields[name] = fields[name].view(np.float16)
            if not np.isfinite(fields[name]).all():
                raise ValueError(f"{tensor.name} in {tensor.file} has scales that are not finite; download it again")
        if "e" in fields and fields["e"].max() == 0xFF:
            raise ValueError(f"{tensor.name} in {tensor.file} has scales that are not finite; download it again")
        pieces.append(decode(fields))
    weight = concatenate(pieces)
    if tensor.kind == "IQ1_M" and not np.isfinite(weight.super_scales).all():  # Its factor is no field of its own.
        raise ValueError(f"{tensor.name} in {tensor.file} has scales that are not finite; download it again")
    return reshaped(weight, *tensor.shape[:-1])


def check_kind(tensor: TensorInfo) -> None:
    if tensor.kind not in FLOATS and tensor.kind not in _QUANTIZED and not _package_decodes(tensor.kind):
        kinds = ", ".join([*FLOATS, *_QUANTIZED])
        raise ValueError(f"{tensor.name} is stored as {tensor.kind}, which is not supported; the types are {kinds}")


def _decoded_by_package(rows: np.ndarray, kind: str) -> np.ndarray:
    """Decodes a type that only a newer `gguf` package knows. It is held as floats."""
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


@functools.cache
def _package_decodes(kind: str) -> bool:
    import gguf

    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    try:
        _decoded_by_package(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        return False
    logger.warning("No kernel reads GGUF's type %s, so tensors of it are held unquantised", kind)
    return True


def _nibbles(encoding: str, fields: _Fields, **others: Any) -> Blocks:
    """Builds a weight of a type that has its low four bits as `Blocks` does."""
    return Blocks(encoding, 2 * fields["q"].shape[1], 32, fields["q"], **others)


def _q4(fields: _Fields) -> Blocks:
    if "m" in fields:
        return _nibbles("int4", fields, scales=fields["d"], mins=-fields["m"])
    return _nibbles("int4", fields, scales=fields["d"], zero=8)


def _q5(fields: _Fields) -> Blocks:
    codes = unpack_plane(fields["q"], 4) | np.unpackbits(fields["h"], axis=1, bitorder="little") << 4
    offset = {"mins": -fields["m"]} if "m" in fields else {"zero": 16}
    return Blocks.pack("int5", codes, group=32, scales=fields["d"], **offset)


def _q8(fields: _Fields) -> Blocks:
    return Blocks.pack("int8", fields["q"] ^ 128, group=32, scales=fields["d"], zero=128)


def _q2_k(fields: _Fields) -> Blocks:
    scales, mins = (part.view(np.int8) for part in (fields["s"] & 15, fields["s"] >> 4))
    return _k_blocks("int4", unpack_plane(fields["q"], 2, run=32), fields, group=16, scales=scales, mins=mins)


def _q3_k(fields: _Fields) -> Blocks:
    codes = unpack_plane(fields["q"], 2, run=32) | unpack_plane(fields["h"], 1, run=32) << 2
    scales = unpack_plane(fields["s"], 4, run=8) | unpack_plane(fields["s_high"], 2, run=4) << 4
    return _k_blocks("int4", codes, fields, group=16, scales=scales.view(np.int8) - 32, zero=4)


def _q4_k_or_q5_k(fields: _Fields) -> Blocks:
    """Decodes either type.

    Twelve bytes hold eight scales and eight minimums of six bits, and the last four of each are spread out.
    """
    rows = len(fields["s"])
    first_scales, first_mins, last = np.moveaxis(fields["s"].reshape(rows, -1, 3, 4), 2, 0)
    scales = np.concatenate([first_scales & 63, last & 15 | first_scales >> 6 << 4], axis=2)
    mins = np.concatenate([first_mins & 63, last >> 4 | first_mins >> 6 << 4], axis=2)
    factors = {"scales": scales.reshape(rows, -1).view(np.int8), "mins": mins.reshape(rows, -1).view(np.int8)}
    codes = unpack_plane(fields["q"], 4, run=32)
    if "h" not in fields:
        return _k_blocks("int4", codes, fields, group=32, **factors)
    return _k_blocks("int5", codes | unpack_plane(fields["h"], 1, run=32) << 4, fields, group=32, **factors)


def _q6_k(fields: _Fields) -> Blocks:
    codes = unpack_plane(fields["q"], 4, run=64) | unpack_plane(fields["h"], 2, run=32) << 4
    return _k_blocks("int6", codes, fields, group=16, scales=fields["s"].view(np.int8), zero=32)


def _k_blocks(encoding: str, codes: np.ndarray, fields: _Fields, **others: Any) -> Blocks:
    return Blocks.pack(encoding, codes, super_group=256, super_scales=fields["d"], super_mins=fields.get("m"), **others)


def _nvfp4(fields: _Fields) -> Blocks:
    """Decodes NVFP4. Its scales have no sign, and NaN counts as 0. The tensor's own scale is another tensor."""
    codes = unpack_plane(fields["q"], 4, run=8)
    scales = np.where(fields["s"] & 0x7F == 0x7F, 0, fields["s"] & 0x7F)
    whole = {"super_group": whole_row(codes.shape[1]), "super_scales": np.ones((len(codes), 1), np.float32)}
    return Blocks.pack("fp4", codes, group=16, scales=scales, **whole)


def _iq4_nl(fields: _Fields) -> Blocks:
    return _nibbles("iq4", fields, scales=fields["d"])


def _iq4_xs(fields: _Fields) -> Blocks:
    scales = unpack_plane(fields["s"], 4, run=1) | unpack_plane(fields["s_high"], 2, run=1) << 4
    return _nibbles("iq4", fields, scales=scales.view(np.int8) - 32, super_group=256, super_scales=fields["d"])


def _mxfp4(fields: _Fields) -> Blocks:
    return _nibbles("fp4", fields, scales=fields["e"], has_exponents=True)


# Each type has the bytes of a block's fields, in their order, and its decoder.
_QUANTIZED: dict[str, tuple[dict[str, int], Callable[[_Fields], Blocks]]] = {
    "Q4_0": ({"d": 2, "q": 16}, _q4),
    "Q4_1": ({"d": 2, "m": 2, "q": 16}, _q4),
    "Q5_0": ({"d": 2, "h": 4, "q": 16}, _q5),
    "Q5_1": ({"d": 2, "m": 2, "h": 4, "q": 16}, _q5),
    "Q8_0": ({"d": 2, "q": 32}, _q8),
    "NVFP4": ({"s": 4, "q": 32}, _nvfp4),
    "TQ1_0": ({"q": 52, "d": 2}, functools.partial(lattices.decode_ternary, "TQ1_0")),
    "TQ2_0": ({"q": 64, "d": 2}, functools.partial(lattices.decode_ternary, "TQ2_0")),
    "IQ1_M": ({"q": 48, "s": 8}, lattices.decode_iq1_m),
    "Q2_K": ({"s": 16, "q": 64, "d": 2, "m": 2}, _q2_k),
    "Q3_K": ({"h": 32, "q": 64, "s": 8, "s_high": 4, "d": 2}, _q3_k),
    "Q4_K": ({"d": 2, "m": 2, "s": 12, "q": 128}, _q4_k_or_q5_k),
    "Q5_K": ({"d": 2, "m": 2, "s": 12, "h": 32, "q": 128}, _q4_k_or_q5_k),
    "Q6_K": ({"q": 128, "h": 64, "s": 16, "d": 2}, _q6_k),
    "IQ4_NL": ({"d": 2, "q": 16}, _iq4_nl),
    "IQ4_XS": ({"d": 2, "s_high": 2, "s": 4, "q": 128}, _iq4_xs),
    "MXFP4": ({"e": 1, "q": 16}, _mxfp4),
    **{
        kind: ({"d": 2, "q": size}, functools.partial(lattices.decode, kind))
        for kind, size in {"IQ3_S": 108, "IQ3_XXS": 96, "IQ2_S": 80, "IQ2_XS": 72, "IQ2_XXS": 64, "IQ1_S": 48}.items()
    },
}
