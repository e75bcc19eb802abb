"""Random quantised weights of a given form, for checking and timing the kernels."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdjax.ops.quant.block_weights import ARRAYS, BITS, BLOCK, LEAST_GROUP, Blocks, pack_codes


@dataclasses.dataclass(frozen=True)
class BlockForm:
    """All that selects a kernel's code for `Blocks`, apart from their shape. A factor is given by its type's name."""

    encoding: str
    group: int
    scales: str
    zero: int = 0
    zero_points: str | None = None
    mins: str | None = None
    super_group: int = 0
    super_scales: str | None = None
    super_mins: str | None = None
    has_exponents: bool = False

    @classmethod
    def of(cls, blocks: Blocks) -> "BlockForm":
        values = {field.name: getattr(blocks, field.name) for field in dataclasses.fields(cls)}
        return cls(**values | {name: values[name].dtype.name for name in ARRAYS if values.get(name) is not None})

    @property
    def run(self) -> int:
        """How many inputs a GPU takes at once. They share their factors."""
        return BLOCK if self.group % BLOCK == 0 and len(self.planes) == 1 else LEAST_GROUP

    @property
    def planes(self) -> dict[str, int]:
        """How many bits of a code each array has. The first has the lowest."""
        bits = BITS[self.encoding]
        return {"codes": bits} if bits in (4, 8) else {"codes": 4, "high_bits": bits - 4}

    def span_of(self, factor: str) -> int:
        """Returns how many inputs share one of these factors."""
        return self.super_group if factor.startswith("super") else self.group

    def random(self, outputs: int, inputs: int) -> Blocks:
        """Returns a random weight of this form, whose values are small enough for float16."""
        rng = np.random.default_rng(0)
        codes = rng.integers(0, 2 ** BITS[self.encoding], (outputs, inputs), np.uint8)
        if self.encoding == "fp8":
            codes[codes & 0x7F == 0x7F] = 0  # These codes mean NaN.
        fields: dict[str, Any] = dataclasses.asdict(self) | pack_codes(codes, BITS[self.encoding])
        for name in ARRAYS:
            if kind := getattr(self, name, None):
                fields[name] = _random_factors(rng, (outputs, -(-inputs // self.span_of(name))), kind)
        if self.has_exponents:
            fields["scales"] = rng.integers(117, 123, fields["scales"].shape, np.uint8)
        return Blocks(inputs=inputs, **fields)


def _random_factors(rng: np.random.Generator, shape: tuple[int, int], kind: str) -> np.ndarray:
    if kind == "int8":
        return rng.integers(-7, 8, shape, np.int8)
    if kind == "uint8":
        return rng.uniform(0.1, 4, shape).astype(jnp.float8_e4m3fn).view(np.uint8)
    return rng.uniform(0.001, 0.004, shape).astype(jnp.dtype(kind))


_K_FACTORS: dict[str, Any] = {"scales": "int8", "super_group": 256, "super_scales": "float16"}
# Together these take every branch of the kernels.
COMMON_FORMS = {
    "W4A16": BlockForm("int4", 128, "bfloat16", zero=8, zero_points="int8"),
    "NVFP4": BlockForm("fp4", 16, "uint8", super_group=2**16, super_scales="float32"),
    "MXFP4": BlockForm("fp4", 32, "uint8", has_exponents=True),
    "FP8": BlockForm("fp8", 128, "float32"),
    "Q4_K": BlockForm("int4", 32, mins="int8", super_mins="float16", **_K_FACTORS),
    "Q5_1": BlockForm("int5", 32, "float16", mins="float16"),
    "Q6_K": BlockForm("int6", 16, zero=32, **_K_FACTORS),
    "Q8_0": BlockForm("int8", 32, "float16", zero=128),
    "IQ4_XS": BlockForm("iq4", 32, **_K_FACTORS),
}
