"""A proposer of the user's own, with weights."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from sdjax import spec
from tests.support.helpers import generate, greedy, ids, reference_greedy, small_llm, timed_as_a_large_model, tiny

PROMPT = ids(10)


@dataclasses.dataclass(frozen=True)
class ByPosition(spec.Proposer):
    """Its weights are the whole text."""

    def propose(self, weights, state, requests):
        positions = requests.length[:, None] + jnp.arange(self.depth)[None, :]
        tokens = weights["texts"][0].at[positions].get(mode="clip")
        return spec.Draft(tokens, jnp.ones(tokens.shape), jnp.full(len(tokens), self.depth)), state


def acceptance(llm):
    llm.spec_stats(reset=True)
    assert generate(llm, [PROMPT], greedy(21)) == [reference_greedy(tiny(), PROMPT, 21)]
    return llm.spec_stats().draft_acceptance_rate


@pytest.mark.parametrize("keys", [{}, {"adaptive": True}], ids=str)
def test_they_are_used_and_updated_and_outlast_sleep(keys):
    text = np.array(PROMPT + reference_greedy(tiny(), PROMPT, 30), np.int32)
    given = jnp.array(text)
    llm = small_llm(tiny(), {"proposer": ByPosition(3), "weights": {"texts": [given]}, **keys})
    if keys.get("adaptive"):
        timed_as_a_large_model(llm)
    assert acceptance(llm) == 1
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        assert acceptance(llm) == 1
    llm.update_weights({"texts.0": (text + 1) % 256}, draft=True)
    assert acceptance(llm) == 0
    with pytest.raises(ValueError, match="shape"):
        llm.update_weights({"texts.0": text[1:]}, draft=True)
    llm.shutdown()
    assert given.tolist() == text.tolist()


def test_weights_that_are_no_arrays_are_named():
    with pytest.raises(ValueError, match=r"texts.0 is a str"):
        small_llm(tiny(), {"proposer": ByPosition(3), "weights": {"texts": ["a"]}})
