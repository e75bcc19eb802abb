"""Random requests, arrivals, aborts, limits and sleeps. SDJAX_TEST_REQUESTS sets how many requests each engine gets."""

import collections
import dataclasses
import itertools
import os
import random

import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax import SamplingParams
from tests.heads import LAYOUTS, head
from tests.helpers import (
    assert_idle,
    assert_same_logprobs,
    assert_same_output,
    draft,
    joined,
    metric,
    ngram,
    plain_llm,
    quick_among,
    run,
    small_llm,
    tiny,
    with_tokenizer,
)
from tests.proposers import Bushy

REQUESTS = int(os.environ.get("SDJAX_TEST_REQUESTS", 100))
CONTEXT = 96
ENGINES = {
    "plain": lambda: (None, {"enable_prefix_caching": False}),
    "ngram": lambda: (ngram(4), {}),
    "tree": lambda: ({"proposer": Bushy(3)}, {"like_gpu": True, "block_size": 8}),
    "draft": lambda: (draft(tiny(noise=0.1), 2, disable_bonus_tokens=True, max_model_len=64), {"like_gpu": True}),
    "self": lambda: (draft(tiny(), 4, max_model_len=80), {"block_size": 4}),
    "draft tree": lambda: (draft(tiny(noise=0.1), num_tree_nodes=7), {"all_buckets": False}),
}
SMALL = {"all_buckets": False, "block_size": 8}
AUTO = {"method": "auto", "num_speculative_tokens": 4, "num_tree_nodes": 7}
ENGINES |= {
    "suffix": lambda: ({"method": "suffix", "num_tree_nodes": 7}, SMALL),
    "recycle": lambda: ({"method": "recycle", "num_speculative_tokens": 3, "num_tree_nodes": 7}, SMALL),
    "auto draft": lambda: ({"method": "auto", "model": tiny(noise=0.1, max_position_embeddings=64)}, SMALL),
    "auto head": lambda: (AUTO | {"model": head("eagle3", "speculators", tiny()).folder}, SMALL | {"like_gpu": True}),
    "adaptive self": lambda: ({"model": tiny()}, SMALL),
}
# The heads share the code that grows chains and trees, so they take turns. `test_heads.py` has each with both.
for (method, layouts), nodes in zip(LAYOUTS.items(), itertools.cycle([None, 7])):
    ENGINES[f"{method} {'tree' if nodes else 'chain'}"] = lambda method=method, layout=layouts[1], nodes=nodes: (
        draft(head(method, layout, tiny()).folder, num_tree_nodes=nodes),
        SMALL,
    )


def random_request(rng, stems):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(1, len(stem))] + rng.choices(range(2, 256), k=rng.choice([0, 0, 3, 20]))
    prompt, tokens = prompt[: CONTEXT - 1], lambda count: rng.sample(range(256), count)
    choices = {
        "n": [2, 3],
        "temperature": [0, 0, 0.3],
        "top_k": [2, 20],
        "top_p": [0.5, 0.9],
        "min_p": [0.1],
        "presence_penalty": [-1, 1],
        "frequency_penalty": [0.5],
        "repetition_penalty": [0.7, 1.3],
        "stop": [["a", "bc"], list("eEfg0123")],
        "stop_token_ids": [tokens(3), tokens(12)],
        "ignore_eos": [True],
        "include_stop_str_in_output": [True],
        "logprobs": [0, 3],
        "prompt_logprobs": [0, 2],
        "logit_bias": [dict.fromkeys(tokens(3), 3.0)],
        "allowed_token_ids": [[*range(66, 70), *tokens(20)]],
        "bad_words": [["ab", "c", "bba"]],
        "speculate": [False],
    }
    values = {name: rng.choice(options) for name, options in choices.items() if rng.random() < 0.2}
    values.setdefault("temperature", rng.choice([0, 1]))
    most = min(rng.randint(1, 40), CONTEXT - len(prompt))
    least = rng.randint(0, most) * (rng.random() < 0.2)
    return prompt, SamplingParams(seed=rng.getrandbits(32), max_tokens=most, min_tokens=least, **values)


def tighten(engine, built, slots, rng):
    """Limits below those that the programs were compiled for need no new programs."""
    pages = slots // built.page_size
    engine.limits = dataclasses.replace(
        built, tokens=rng.choice([4, 7, 16, 32]), num_pages=pages, rest_at=rng.choice([None, None, 2, 4])
    )
    engine.run_ahead = rng.random() < 0.5
    engine._restart()


def make_fickle(planner, depths, rng):
    """The planner's decisions follow the clock. Here it runs, and is then overruled at random."""
    choose, share = planner.choose, planner.share

    def any_choice(*load):
        lookups = planner._lookups and rng.random() < 0.8
        return choose(*load)._replace(
            lookups=lookups,
            depth=rng.choice([*depths, depths[-1]]),
            scouting=rng.random() < 0.2,
            reach=rng.choice([1, 1000, 1000]),
        )

    def any_share(gains, *load):
        return np.array(
            [
                rng.choice([own, rng.randint(0, most), most])
                for own, most in zip(share(gains, *load), (gains > 0).sum(1), strict=True)
            ]
        )

    planner.choose, planner.share = any_choice, any_share


def drive(llm, requests, rng):
    """The chunks of each request, read from several streams at random, with the odd interruption."""
    waiting, streams, chunks = collections.deque(enumerate(requests)), {}, [[] for _ in requests]
    while waiting or streams:
        event = rng.random()
        if waiting and (not streams or event < 0.2):
            index, (prompt, params) = waiting.popleft()
            streams[index] = llm.stream({"prompt_token_ids": prompt}, params)
        elif event > 0.99:
            streams.pop(rng.choice(list(streams))).close()
        elif event > 0.988:
            llm.sleep(level=1)
            llm.wake_up()
        elif event > 0.984:
            llm.reset_prefix_cache()
        elif event > 0.98:
            llm.update_weights({"model.norm.weight": load_file(f"{tiny()}/model.safetensors")["model.norm.weight"]})
        elif chunk := next(streams[index := rng.choice(list(streams))], None):
            chunks[index].append(chunk)
        else:
            del streams[index]
    return chunks


@pytest.mark.parametrize("name", quick_among(ENGINES, "eagle3 tree"))
def test_every_request_equals_its_solo_plain_run(name):
    (config, options), rng, seen = ENGINES[name](), random.Random(name), collections.Counter()
    folder = with_tokenizer(tiny())
    llm = small_llm(
        folder, config, max_model_len=CONTEXT, num_gpu_blocks_override=100, **{"all_buckets": True} | options
    )
    plain, built = plain_llm(folder), llm._engine.limits
    if steering := llm._engine.steering:
        make_fickle(steering.planner, llm._engine.runner.buckets.depths, random.Random(0))
    for turn in range(REQUESTS // 20):
        tighten(llm._engine, built, (CONTEXT, 160, CONTEXT, 400)[turn % 4], rng)  # the smallest pool forces preemption
        stems = [rng.choices(range(2, rng.choice([6, 256])), k=rng.randint(10, 75)) for _ in range(3)]
        requests = [random_request(rng, stems) for _ in range(20)]
        for (prompt, params), chunks in zip(requests, drive(llm, requests, rng), strict=True):
            (expected,) = run(plain, [prompt], params)
            parts = [output for chunk in chunks for output in chunk.outputs]
            if chunks and chunks[-1].finished and all(part.finish_reason != "abort" for part in parts):
                for output in expected.outputs:
                    assert_same_output(joined(chunks, output.index), output)
                assert_same_logprobs(chunks[0].prompt_logprobs, expected.prompt_logprobs)
                seen["finished"] += 1
                seen["hit the prefix cache"] += chunks[0].num_cached_tokens > 0
            else:
                tokens = [token for part in parts if part.index == 0 for token in part.token_ids]
                assert tokens == expected.outputs[0].token_ids[: len(tokens)]
                seen["aborted"] += 1
        assert_idle(llm)
    stats, seen["preemptions"] = llm.spec_stats(), metric(llm, "num_preemptions")
    print(name, dict(seen), stats)
    assert seen["finished"] > REQUESTS / 2
    assert seen["aborted"] and seen["preemptions"]
    assert seen["hit the prefix cache"] or name == "plain"
    assert stats.num_accepted_tokens or name == "plain"
    assert stats.draft_acceptance_rate == 1 or "self" not in name
