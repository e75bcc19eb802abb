"""A drafter in plain Python, and the checking of what it returns. No JAX."""

import abc
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdjax.errors import ProposerError

TokenPath = tuple[int, ...]  # These are the tokens from below a draft's root down to one of its nodes.


class HostProposer(abc.ABC):
    """A drafter in plain Python. It runs on the host between steps, so there is nothing to compile for a new one.

        class Repeat(spec.HostProposer):
            def propose(self, tokens):
                return [tokens[-1]] * 3

        llm = LLM(model, speculative_config={"proposer": Repeat()})

    The keys `num_speculative_tokens` and `num_tree_nodes` bound a draft's depth and its size. Both are 15 by default,
    and what lies beyond them is dropped.
    """

    @abc.abstractmethod
    def propose(self, tokens: list[int]) -> Sequence[int] | Sequence[Sequence[int]]:
        """Guesses how one request's text goes on.

        Args:
            tokens: The ids of its prompt and of its output so far. The list is yours to change.

        Returns:
            A list of ids, which may be empty. For a tree, a list of such lists, with the likeliest first. Lists that
            begin alike share those nodes.
        """

    def reset(self) -> None:  # noqa: B027 (one that learns nothing need not define it)
        """Forgets what it has learned from earlier text.

        `reset_draft_history` calls it, as do a replay and each turn of a comparison before they begin. Without it, a
        proposer that learns would be scored on answers that it has already seen.
        """


def ask(proposer: HostProposer, tokens: list[int], vocab_size: int, depth: int, nodes: int | None) -> list[TokenPath]:
    """Returns the path to each node that the proposer drafts, in its own order. With no `nodes` the draft is a chain.

    Raises:
        ProposerError: The proposer raised an exception, or returned something that is no draft.
    """
    name = f"{type(proposer).__name__}.propose"
    try:
        returned = proposer.propose(tokens)
    except Exception as error:  # The user's code can raise anything.
        raise ProposerError(f"{name} raised {type(error).__name__}: {error}") from error

    chains = _chains(returned, name, vocab_size)
    paths: dict[TokenPath, None] = {}
    for chain in chains if nodes else chains[:1]:
        for end in range(1, min(len(chain), depth) + 1):
            paths[chain[:end]] = None
    return list(paths)[:nodes]


def _chains(returned: Any, name: str, vocab_size: int) -> list[TokenPath]:
    """Checks what a proposer has returned, and gives it as one or more chains."""

    def refusal() -> ProposerError:
        return ProposerError(
            f"{name} must return a list of token ids, or a list of such lists, not {reprlib.repr(returned)}"
        )

    if not _is_list(returned):
        raise refusal()
    chains = returned if len(returned) and _is_list(returned[0]) else [returned]
    for chain in chains:
        if not _is_list(chain):
            raise refusal()
        for token in chain:
            if isinstance(token, bool) or not isinstance(token, int | np.integer):
                raise refusal()
            if not 0 <= token < vocab_size:
                raise ProposerError(f"{name} returned the id {token}, outside the vocabulary of {vocab_size}")
    return [tuple(map(int, chain)) for chain in chains]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)
