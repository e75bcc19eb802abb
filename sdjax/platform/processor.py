"""This CPU's vendor and features, under the names that Linux gives them."""

import functools
import subprocess
from typing import NamedTuple

from archspec.cpu.detect import detected_info

_APPLE_FEATURES = {"FEAT_DotProd": "asimddp", "FEAT_I8MM": "i8mm", "FEAT_BF16": "bf16"}


class Processor(NamedTuple):
    vendor: str
    features: frozenset[str]


@functools.cache
def detect() -> Processor:
    """Returns what the operating system says of this CPU.

    `archspec.cpu.host` would give the nearest named model instead. That is a generic one, without BF16 and VNNI, as
    soon as a virtual machine hides any feature of the real one.
    """
    found = detected_info()
    if found.vendor == "Apple" and not found.features:
        return Processor(found.vendor, _apple_features())
    return Processor(found.vendor, frozenset(found.features))


def _apple_features() -> frozenset[str]:
    """Asks macOS for the features of an Apple processor, of which archspec gives only the name."""
    listed = subprocess.run(["/usr/sbin/sysctl", "hw.optional"], capture_output=True, text=True, check=False)
    lines = listed.stdout.splitlines()
    return frozenset(name for key, name in _APPLE_FEATURES.items() if f"hw.optional.arm.{key}: 1" in lines)
