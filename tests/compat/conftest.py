import sys

import pytest

import sdjax
import sdjax.utils
from sdjax.compat import install_as_vllm


@pytest.fixture
def clean_imports(monkeypatch):
    """Undoes whatever the test installs as vLLM."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]
    for package in (sdjax, sdjax.utils):
        for name, value in list(vars(package).items()):
            if getattr(value, "__name__", "").startswith("sdjax._vllm."):
                delattr(package, name)


@pytest.fixture
def as_vllm(clean_imports):
    install_as_vllm()
