"""Sorts the collected tests into tiers, and shares them out among the workers. CONTRIBUTING.md describes the marks."""

import collections
import platform
import re

import pytest


def mark_matrices(items):
    """Under `matrix_except(*patterns)`, each case whose id fits no pattern gets the mark `matrix`.

    So does each case of the kernels for Arm, unless this is an Arm machine, since it runs under an emulator.
    """
    for item in items:
        if "neon_" in item.name and platform.machine() == "x86_64":
            item.add_marker("matrix")
        if (mark := item.get_closest_marker("matrix_except")) and not any(_fits(item, one) for one in mark.args):
            item.add_marker("matrix")


def check_patterns(items):
    """A pattern that no case fits any more would take a whole test out of `make test`."""
    cases = collections.defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("matrix_except"):
            cases[item.originalname, mark.args].append(item)
    for (name, patterns), own in cases.items():
        for pattern in patterns:
            if not any(_fits(item, pattern) for item in own):
                raise pytest.UsageError(f"no case of {name} fits matrix_except({pattern!r})")


def keep_files_together(items):
    """A file's tests share engines and fixtures, so one worker runs them, unless they are marked `apart`."""
    for item in items:
        if not item.get_closest_marker("apart"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def _fits(item, pattern):
    """A `*` stands for any text."""
    return re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), item.callspec.id)
