"""The versions and settings that a report was made with, as plain data."""

import dataclasses
import json
import os
import platform
from typing import Any

import sdjax
from sdjax._utils.versions import installed_versions
from sdjax.config import SpeculativeConfig
from sdjax.llm import LLM

_PACKAGES = ("jax", "jaxlib", "flax", "transformers")
_LEFT_OUT = ("hf_token", "weights")  # A report is made to be published, and is no place for arrays.
_LONGEST = 200  # An object of the user's is described in so many characters.


def versions() -> dict[str, str]:
    return {"sdjax": sdjax.__version__, **installed_versions(_PACKAGES), "python": platform.python_version()}


def describe_engine(llm: LLM) -> dict[str, Any]:
    """Returns the options that an engine was given, and what it has settled on."""
    info = llm.llm_engine.info
    settled = {name: getattr(info, name) for name in ("kernels", "max_model_len", "max_num_seqs", "draft_depth")}
    return stated(llm.llm_engine.options) | settled | {"proposers": list(info.proposers)}


def stated(settings: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass that differ from their defaults, as JSON would read them back."""
    fields = [field for field in dataclasses.fields(settings) if field.name not in _LEFT_OUT]
    values = {field.name: getattr(settings, field.name) for field in fields}
    differing = {field.name: values[field.name] for field in fields if values[field.name] != field.default}
    return json.loads(json.dumps(differing, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, SpeculativeConfig):
        return stated(value)
    return getattr(value, "__name__", None) or repr(value)[:_LONGEST]
