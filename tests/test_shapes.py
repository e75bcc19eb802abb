"""The tests do check the shapes in the source's annotations."""

import jax.numpy as jnp
import jaxtyping
import pytest

from sdjax.sampling.filters import top_k


@pytest.mark.quick
def test_arguments_that_disagree_on_an_axis_are_caught():
    with pytest.raises(jaxtyping.TypeCheckError, match="rows"):
        top_k(jnp.zeros((2, 8)), jnp.ones(1, int))
