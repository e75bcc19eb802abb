"""Breaks one Triton kernel on purpose, each in another way."""

import contextlib
import importlib
import os
from dataclasses import replace
from unittest import mock

import jax

from sdjax.models.loading import kernel_check


def refuse(**constants):
    raise RuntimeError("too much shared memory:\n102656 bytes")


# For each kernel: its module, and a change to the constants that it is launched with.
BREAKS = {
    "add and norm": ("norm", lambda **constants: constants | {"EPS": 1.0}),
    "rope and cache write": ("rotary", lambda **constants: constants | {"CAPACITY": 64}),
    "attention": ("attention", lambda **constants: constants | ({"PAGE": 8} if "PAGE" in constants else {})),
    "path move": ("paths", refuse),
    "quantised product": ("block_linear", lambda **constants: constants | {"FORM": replace(constants["FORM"], zero=1)}),
}


@contextlib.contextmanager
def broken(name):
    file, change = BREAKS[name]
    module = importlib.import_module(f"sdjax.ops.triton.{file}")
    launch = module.launch
    jax.clear_caches()
    with (
        mock.patch.object(module, "launch", lambda *args, **constants: launch(*args, **change(**constants))),
        mock.patch.object(kernel_check, "_passes", kernel_check._passes.__wrapped__),
    ):
        yield
    jax.clear_caches()


def run_broken(name, function):
    """For another process, which a mock would not reach."""
    with broken(name):
        return function()


def crash():
    os._exit(1)
