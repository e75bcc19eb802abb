"""The sizes that programs are compiled for, over many settings and with nothing compiled."""

import itertools

import pytest

from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.runner.buckets import Buckets

pytestmark = pytest.mark.quick

LOOKUPS, MODEL = {"observes": True}, {"absorbs": True}
HEAD = MODEL | {"reads_features": True}
DRAFTERS = {
    "none": {},
    **{f"chain of {nodes}": MODEL | {"nodes": nodes} for nodes in (1, 5, 10)},
    "head with a tree": HEAD | {"nodes": 32},
    "suffix": LOOKUPS | {"nodes": 63},
    "planned chain": LOOKUPS | MODEL | {"nodes": 4, "planned_depth": 4},
    "auto": LOOKUPS | {"nodes": 63, "planned_depth": 0},
    "auto with a head": LOOKUPS | HEAD | {"nodes": 63, "planned_depth": 5},
    "auto with a draft model": LOOKUPS | MODEL | {"nodes": 63, "planned_depth": 5},
}
SIZES = [(1, 16, None), (3, 40, None), (32, 256, None), (64, 1024, 512), (256, 2048, 1024), (2**14, 2**17, None)]


def limits_for(drafter, rows, tokens, decode_tokens):
    sizes = {"rows": rows, "tokens": tokens, "decode_tokens": decode_tokens, "max_model_len": 8192}
    return Limits(**sizes, num_pages=1, page_size=16, drafter=DrafterLimits(**DRAFTERS[drafter]))


def all_buckets(drafter, launch_bound):
    for (rows, tokens, decode_tokens), top in itertools.product(SIZES, (20, 1000)):
        limits = limits_for(drafter, rows, tokens, decode_tokens)
        yield Buckets.choose(limits, top, launch_bound)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("launch_bound", [False, True])
def test_no_settings_need_more_than_60_programs(drafter, launch_bound):
    """A test of `warmup` ties `num_programs` to what an engine really compiles."""
    assert max(buckets.num_programs for buckets in all_buckets(drafter, launch_bound)) <= 60


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_decode_step_of_up_to_64_requests_has_a_joined_program(drafter):
    for buckets in all_buckets(drafter, launch_bound=True):
        limits, compiled = buckets.limits, set(buckets.covering_shapes())
        for requests in range(1, min(limits.rows, 64) + 1):
            most = min(requests * (1 + limits.drafter.nodes), limits.max_decode_tokens)
            for tokens, drafts in itertools.product((requests, most), {False, limits.drafter.nodes > 0}):
                shape = buckets.fused_shape_for(requests, tokens, drafts, False, limits.drafter.planned_depth)
                assert shape in compiled
                assert shape.drafts >= requests
                assert shape.tokens >= tokens
                assert shape.is_paused or shape.tokens == buckets.charged(requests, tokens)
        assert buckets.fused[0].requests == 1


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_small_step_that_is_not_joined_is_not_padded_to_the_largest(drafter):
    """Every step of a lone request with a grammar is such a step."""
    buckets = Buckets.choose(limits_for(drafter, 256, 2048, 1024), 20, True)
    assert buckets.tokens[0] <= 32
    assert buckets.logits[0] <= 64
    assert buckets.drafts[0] <= 64
    assert buckets.absorbed[0] <= 256
