"""Dummy runs: launches that schedule nothing, by which programs are compiled and warmed up."""

from typing import NamedTuple

from sdjax.core.compilation.compiler import Name
from sdjax.core.limits import Limits
from sdjax.core.runner.stages import LogprobShape, Shape, logprobs_program, step_programs


class DummyRun(NamedTuple):
    """A step of some shape, or else the auxiliary program of some name."""

    shape: Shape | None = None
    logprobs: LogprobShape | None = None
    auxiliary: str = ""

    def programs(self, limits: Limits) -> list[Name]:
        """Returns the keys of the programs that it launches."""
        if self.shape is None:
            return [(self.auxiliary,)]
        keys = [program.key for program in step_programs(self.shape, limits)]
        if self.logprobs:
            keys.append(logprobs_program(self.logprobs.size, self.logprobs.top).key)
        return keys
