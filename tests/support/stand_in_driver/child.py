"""The process that runs on the stand-in driver, and what a function there can ask of the driver."""

import ctypes
import gc
import importlib
import json
import os
import sys

from jax._src import hardware_utils


def free_mib():
    """Returns how much of the card no program holds."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value / 2**20


def set_used_mib(used_mib):
    """Changes how much of the card other programs hold."""
    os.environ["STAND_IN_USED_BYTES"] = str(used_mib * 2**20)


def launches_of(action):
    """Calls `action`, and returns how many graphs it has launched, and how many kernels outside them."""
    driver = ctypes.CDLL("libcuda.so.1")
    graphs = ctypes.c_long.in_dll(driver, "stand_in_graph_launches")
    kernels = ctypes.c_long.in_dll(driver, "stand_in_kernel_launches")
    graphs.value = kernels.value = 0
    action()
    return {"graphs": graphs.value, "kernels": kernels.value}


def main():
    gc.set_threshold(50_000)  # Most of what importing and tracing allocate lives on.
    hardware_utils.has_visible_nvidia_gpu = lambda: True  # It looks for a file in /dev.
    module, name, keywords = json.loads(sys.argv[1])
    function = getattr(importlib.import_module(module), name)
    print(json.dumps(function(**keywords)))


if __name__ == "__main__":
    main()
