"""The formats of pre-quantised safetensors. Each file has the `METHODS` that it reads, and `read_scheme`."""

import re
from typing import Any

from sdjax.models.loading.formats import auto_round, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from sdjax.models.loading.formats.scheme import Scheme

_FORMATS = (auto_round, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4)


def read_scheme(config: Any) -> Scheme:
    """Returns the scheme of a `quantization_config`, and refuses whatever it cannot read."""
    method = config
    if isinstance(config, dict):
        producer = config["producer"].get("name") if isinstance(config.get("producer"), dict) else None
        method = config.get("quant_method") or config.get("quant_library") or producer or "unnamed"
    known = next((one for one in _FORMATS if str(method).lower() in one.METHODS), None)
    if known is None or not isinstance(config, dict):
        names = ", ".join(one.METHODS[0] for one in _FORMATS)
        raise ValueError(f"pre-quantised checkpoints ({method}) are not supported; the methods are {names}, and GGUF")
    try:
        return known.read_scheme(config)
    except ValueError as error:
        raise ValueError(f"in a pre-quantised checkpoint ({method}), {error}") from error
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise ValueError(f"in a pre-quantised checkpoint ({method}), a field is missing or invalid: {error}") from error
