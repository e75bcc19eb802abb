"""Answers imports of `vllm` with sdjax's modules."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

# Programs choose their calls by vLLM's version. Of a later one, TRL asks for sampling masks, which sdjax lacks.
VLLM_VERSION = "0.27.1"

_PACKAGES = ("sdjax", "sdjax._vllm")  # `vllm.x` is the `x` of the first of these that has one.


def install_as_vllm() -> None:
    """Makes `import vllm` give sdjax in this process, even if vLLM is installed. A second call does nothing.

    Call it before lm-eval or TRL is imported, since they look for vLLM as they load.

    Raises:
        RuntimeError: If vLLM has been imported already.

    Example:
        sdjax.compat.install_as_vllm()
        from vllm import LLM, SamplingParams
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if sys.modules.get("vllm") is not None:
        raise RuntimeError("vLLM has been imported already; call install_as_vllm() before anything imports it")
    sys.meta_path.insert(0, _Finder())


class _Finder(importlib.metadata.DistributionFinder):
    """Finds vLLM's modules, and its entry among the installed packages."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "vllm":
            return None
        for package in _PACKAGES:
            own_name = package + name.removeprefix("vllm")
            if _exists(own_name):
                return importlib.machinery.ModuleSpec(name, _Alias(own_name))
        return None

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        """Answers only a search by name, so that a list of the installed packages stays true."""
        name = context and context.name
        return [_Distribution()] if name and name.lower() == "vllm" else []


class _Alias(importlib.abc.Loader):
    """Gives a module a second name. Loading its file again would make a second copy of each class."""

    def __init__(self, own_name: str) -> None:
        self._own_name = own_name

    def exec_module(self, module: types.ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._own_name)


class _Distribution(importlib.metadata.Distribution):
    """A package that has only vLLM's name and a version."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: vllm\nVersion: {VLLM_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(f"sdjax stands in for vLLM, and does not have its file {path}")


def _exists(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # A package above it is missing.
        return False
