"""Imports jax and flax before anything else does, and says what to install if they do not work together."""

import importlib
import importlib.metadata
import sys
from collections.abc import Iterable

from sdjax._utils.command import IS_COMMAND

# The newest releases that pyproject.toml allows.
NEWEST_PAIR = ("jax==0.12.1", "flax==0.12.12") if sys.version_info >= (3, 12) else ("jax==0.10.2", "flax==0.12.8")


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Returns the version of each package that is installed. Of two copies, it is that of the one which is imported."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in packages}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _version(package: str) -> str:
    return installed_versions([package]).get(package, "(not installed)")


try:
    importlib.import_module("flax.nnx")  # sdjax needs it anyway, so a good pair costs nothing.
except (ImportError, AttributeError, RuntimeError, TypeError) as error:
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    advice = (
        f"jax {_version('jax')} and flax {_version('flax')} cannot be imported together; "
        f"run `pip install {' '.join(NEWEST_PAIR)}`. Cause: {cause}"
    )
    if IS_COMMAND:
        raise SystemExit(f"sdjax: {advice}") from None
    raise ImportError(advice) from error
