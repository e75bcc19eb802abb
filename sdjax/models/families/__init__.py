"""The model families. Each file here has `FAMILIES`, and is found by itself."""

import copy
import dataclasses
import functools
import importlib
import logging
import pkgutil
from collections.abc import Mapping
from typing import Any

from sdjax.models.config import DTYPES, DecoderConfig
from sdjax.models.family import Family
from sdjax.models.vision_spec import VisionSpec

logger = logging.getLogger(__name__)


def read_config(fields: Mapping[str, Any]) -> DecoderConfig:
    """Returns what a whole config.json describes. A multimodal wrapper is read as its text model and its tower."""
    family = _family_of(fields)
    is_wrapped = fields["model_type"] == family.wrapper_type
    hf = complete(text_fields(fields) | {"model_type": family.model_type} if is_wrapped else fields)
    try:
        config = family.read(hf)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"a field is missing or invalid: {error}") from error
    if is_wrapped:
        config = dataclasses.replace(config, vision=_vision_of(family, fields, config))
    stored_dtype = str(hf.dtype).removeprefix("torch.")
    return dataclasses.replace(config, stored_dtype=stored_dtype if stored_dtype in DTYPES else config.stored_dtype)


def text_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a wrapper's `text_config`, with what the wrapper says for the whole model."""
    text = fields.get("text_config")
    if not isinstance(text, dict):
        raise ValueError(f"text_config must be an object with the text model's fields, not {text!r}")
    whole = ("dtype", "torch_dtype", "tie_word_embeddings")
    return text | {name: fields[name] for name in whole if fields.get(name) is not None}


def complete(fields: Mapping[str, Any]) -> Any:
    """Returns transformers' config object, which fills in the family's defaults and reads every era's rope fields."""
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**copy.deepcopy(dict(fields)))
    except ValueError:
        raise
    except Exception as error:  # Its validation errors share no base class.
        raise ValueError(f"a field is missing or invalid: {error}") from error


@functools.cache
def known_families() -> list[Family]:
    """Returns those of this package's files, and then those that have been registered."""
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return [family for module in modules for family in module.FAMILIES]


def register_family(family: Family) -> None:
    """Lets this process load a family that is defined outside the package.

        register_family(Family("llama", ("MyLlamaForCausalLM",), read_my_llama))

    transformers has to know its `model_type`. The architecture tells it from another family of that type.
    """
    known_families().append(family)


def _vision_of(family: Family, fields: Mapping[str, Any], text: DecoderConfig) -> VisionSpec | None:
    """Returns the wrapper's tower, or None if it has none that can run. Its text model works all the same."""
    if not family.read_vision or not fields.get("vision_config"):
        return None
    try:
        vision = family.read_vision(fields)
        vision.check_fits(text.vocab_size, text.hidden_size)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        logger.info("The model will take no images, since its vision_config is not supported: %s", error)
        return None
    return vision


def _family_of(fields: Mapping[str, Any]) -> Family:
    model_type, architectures = fields.get("model_type"), fields.get("architectures")
    # An exact name goes before one that only ends like a family's.
    for family in sorted(known_families(), key=lambda one: architectures not in [[name] for name in one.architectures]):
        is_its_type = model_type is not None and model_type in (family.model_type, family.wrapper_type)
        if is_its_type and _names_the_family(architectures, family):
            return family
    names = [name for family in known_families() for name in family.architectures]
    raise ValueError(
        f"architecture {architectures} (model_type {model_type!r}) is not supported; "
        f"the supported ones are {', '.join(names)}"
    )


def _names_the_family(architectures: Any, family: Family) -> bool:
    """Returns whether the architectures are the family's.

    Training tools save the name of their own wrapper, such as FSDPLlamaForCausalLM, or an old spelling.
    """
    if not architectures:
        return True
    endings = (*map(str.lower, family.architectures), "automodelforcausallm")
    names = architectures if isinstance(architectures, list) else [architectures]
    return all(str(name).lower().endswith(endings) for name in names)
