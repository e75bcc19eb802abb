"""Runs PTX, the code that XLA makes of a Triton kernel, on NumPy arrays.

It has the instructions that sdjax's kernels use, and names any other. It checks:

- that each access is aligned, and lies within its array or within the program's shared memory;
- that no warp uses shared memory that another has used since their last barrier, unless both only read it;
- that no warp reads a byte of an output that another has written since their last barrier;
- that no program uses a byte of an output that another program writes;
- that nothing reads an asynchronous copy before waiting for it. Until then its destination holds NaN.

It does not check what ptxas makes of the PTX, nor the waits for an H100's asynchronous products.
"""

from tests.support.ptx.machine import run
from tests.support.ptx.memory import Fault

__all__ = ["Fault", "run"]
