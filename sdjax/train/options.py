"""The options of `train`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from sdjax._utils.checks import check_fields, check_float, check_int, option
from sdjax.config import Name
from sdjax.train.students import STUDENTS

METHODS = tuple(STUDENTS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions:
    method: str = option("eagle3", f"one of {', '.join(METHODS)}")
    minutes: float | None = option(None, "the time budget of the whole run, resumed parts included")
    steps: int | None = option(None, "the budget in optimiser steps; the run ends with whichever is spent first")
    prompts: Name | None = option(None, "a prompt file; by default the target writes its own prompts")
    data: Name | None = option(None, "the folder for the target's outputs, which runs can share (OUTPUT/data)")
    max_data_gb: float = option(20.0, "beyond this much on disk, new outputs replace the oldest")
    passes: float = option(4.0, "how often a token is trained on before the target writes more")
    max_length: int = option(512, "tokens in a conversation, and in a training sequence")
    temperature: float = option(0.6, "of the target's answers")
    depth: int = option(4, "how many tokens ahead the drafter learns")
    draft_vocab_size: int | None = option(
        None, "how many frequent tokens it learns (EAGLE-3: 32768; others: a sixth of all)"
    )
    batch_size: int | None = option(None, "sequences in a step (2 on CPU, 16 on GPU)")
    learning_rate: float = option(0.02, "the peak rate of the Muon optimiser")
    checkpoint_minutes: float = option(5.0, "the time between checkpoints")
    seed: int = option(0, "of the weights, the target's samples and the order of the data")
    revision: str | None = option(None, "of the target")
    dtype: str = option("auto", "of the target, and of the saved drafter")

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "TrainOptions":
        check_fields(keywords, cls, "option")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        if self.minutes is None and self.steps is None:
            raise ValueError("give a budget: minutes, steps or both")
        integers = {"steps": (0, 2**31 - 1), "max_length": (32, 2**15), "depth": (1, 16), "seed": (0, 2**63 - 1)}
        for name, bounds in (integers | {"draft_vocab_size": (2, 2**24), "batch_size": (1, 2**12)}).items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), *bounds))
        for name in ("minutes", "max_data_gb", "passes", "learning_rate", "checkpoint_minutes", "temperature"):
            if getattr(self, name) is not None:
                value = check_float(name, getattr(self, name), 0, open_below=name != "temperature")
                object.__setattr__(self, name, value)
        for name in ("prompts", "data", "revision"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name} must be a name or a path, not {getattr(self, name)!r}")
        if self.max_length % 8:
            raise ValueError(f"max_length must be a multiple of 8, not {self.max_length}")
