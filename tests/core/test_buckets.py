"""The sizes that programs are compiled for, over many settings and with nothing compiled."""

import itertools

import pytest

from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.runner.buckets import Buckets

pytestmark = pytest.mark.quick

MODEL_FREE, MODEL = {"observes": True}, {"absorbs": True}
HEAD = MODEL | {"reads_features": True}
DRAFTERS = {
    "none": {},
    **{f"chain of {nodes}": MODEL | {"nodes": nodes} for nodes in (1, 5, 10)},
    "head with a tree": HEAD | {"nodes": 32},
    "suffix": MODEL_FREE | {"nodes": 63},
    "planned chain": MODEL_FREE | MODEL | {"nodes": 4, "planned_depth": 4},
    "auto": MODEL_FREE | {"nodes": 63, "planned_depth": 0},
    "auto with a head": MODEL_FREE | HEAD | {"nodes": 63, "planned_depth": 5},
    "auto with a draft model": MODEL_FREE | MODEL | {"nodes": 63, "planned_depth": 5},
}
SIZES = [(1, 16, None), (3, 40, None), (32, 256, None), (64, 1024, 512), (256, 2048, 1024), (2**14, 2**17, None)]


# Each of these adds an auxiliary program.
EXTRAS = {"window": 128, "saved_states": 4, "adapter_slots": 2}


def limits_for(drafter, rows, tokens, decode_tokens, **extras):
    sizes = {"rows": rows, "tokens": tokens, "decode_tokens": decode_tokens, "max_model_len": 8192}
    drafter = DrafterLimits(**DRAFTERS[drafter], takes_host_drafts=drafter != "none")
    return Limits(**sizes, **extras, num_pages=1, page_size=16, drafter=drafter)


def all_buckets(drafter, launch_bound):
    for (rows, tokens, decode_tokens), (top, extras) in itertools.product(
        SIZES, [(20, {}), (1000, {}), (1000, EXTRAS)]
    ):
        limits = limits_for(drafter, rows, tokens, decode_tokens, **extras)
        for free_tokens in (16, 32, 64) if launch_bound and limits.drafter.planned_depth is not None else (64,):
            yield Buckets.choose(limits, top, launch_bound, free_tokens)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("launch_bound", [False, True])
def test_no_settings_need_more_than_60_programs(drafter, launch_bound):
    """A test of `warmup` ties `num_programs` to what an engine really compiles."""
    assert max(buckets.num_programs for buckets in all_buckets(drafter, launch_bound)) <= 60


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_decode_step_of_up_to_64_requests_has_a_fused_program(drafter):
    for buckets in all_buckets(drafter, launch_bound=True):
        limits, compiled = buckets.limits, set(buckets.covering_shapes())
        for requests in range(1, min(limits.rows, 64) + 1):
            most = min(requests * (1 + limits.drafter.nodes), limits.max_decode_tokens)
            for tokens, drafts in itertools.product((requests, most), {False, limits.drafter.nodes > 0}):
                shape = buckets.fused_shape_for(requests, tokens, drafts, False, limits.drafter.planned_depth)
                assert shape in compiled
                assert shape.fused_rows >= requests
                assert shape.drafts >= requests or not drafts
                assert shape.tokens >= tokens
                is_paused = limits.drafter.nodes and not shape.drafts
                assert is_paused or shape.tokens == buckets.charged(requests, tokens)
        assert buckets.fused[0].requests == 1


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_small_step_that_is_not_fused_is_not_padded_to_the_largest(drafter):
    """Every step of a lone request with a grammar is such a step."""
    buckets = Buckets.choose(limits_for(drafter, 256, 2048, 1024), 20, True)
    assert buckets.tokens[0] <= 32
    assert buckets.logits[0] <= 64
    assert buckets.drafts[0] <= 64
    assert buckets.draft_prefill[0] <= 256


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_by_default_a_cpu_pads_a_step_to_less_than_double_and_a_whole_draft_not_at_all(drafter):
    buckets = Buckets.choose(limits_for(drafter, 32, 256, None, **EXTRAS), 20, False)
    assert {1, 2, 4, 8, 16, 32, 1 + buckets.limits.drafter.nodes} <= set(buckets.tokens) & set(buckets.logits)
    assert {64, 128, 256} <= set(buckets.tokens)
    if buckets.limits.drafter.absorbs:
        assert buckets.draft_prefill[:-1] == buckets.tokens[:-1]
