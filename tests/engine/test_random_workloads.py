"""Random requests, arrivals, aborts, limits, pauses and sleeps, through `LLM`, `LLMEngine` and `AsyncLLM` in turn.

SDJAX_TEST_REQUESTS sets how many requests each engine gets, and adds an engine for each family and each format.
"""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import random
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax import AsyncLLM, RequestOutputKind, SamplingParams
from sdjax.core.runner import vision_plan
from sdjax.core.speculation.planner import Setting
from sdjax.lora.request import LoRARequest
from sdjax.ops.backend import choose_backend
from tests.gguf_files import quantized
from tests.support.adapters import adapter
from tests.support.assistants import gemma_assistant, with_mtp_head
from tests.support.exports import FORMATS, exported, with_mxfp4_experts
from tests.support.heads import LAYOUTS, head
from tests.support.helpers import (
    FAMILIES,
    assert_idle,
    assert_same_logprobs,
    assert_same_output,
    core_of,
    draft,
    joined,
    metric,
    ngram,
    plain_llm,
    promises_same_bits,
    quick_among,
    small_llm,
    sums_in_one_order,
    tiny,
    with_tokenizer,
)
from tests.support.proposers import Bushy
from tests.support.vision import drawn, tiny_vision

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
# These engines' targets and draft models have vision towers, and half of their requests have images.
SEEING = {
    "adaptive self": functools.partial(tiny_vision, "idefics3"),
    "hybrid self": functools.partial(tiny_vision, "qwen3_5"),
    "windows and experts": functools.partial(tiny_vision, "gemma4_moe", bidirectional=True),
}
SMALL = {"all_buckets": False, "block_size": 8}
AUTO = {"method": "auto", "num_speculative_tokens": 4, "num_tree_nodes": 7}
ENGINES |= {
    "suffix": lambda: ({"method": "suffix", "num_tree_nodes": 7}, SMALL),
    "recycle": lambda: ({"method": "recycle", "num_speculative_tokens": 3, "num_tree_nodes": 7}, SMALL),
    "auto draft": lambda: ({"method": "auto", "model": tiny(noise=0.1, max_position_embeddings=64)}, SMALL),
    "auto head": lambda: (AUTO | {"model": head("eagle3", "speculators", tiny()).folder}, SMALL | {"like_gpu": True}),
    "adaptive self": lambda: ({"model": SEEING["adaptive self"]()}, SMALL),
}
# These have a target of their own.
FAMILY_OF = {"windows and experts": "gemma4_moe", "shared windows": "gemma4_e"}
FAMILY_OF |= {"hybrid self": "qwen3_5", "hybrid tree": "qwen3_5_moe", "hybrid head": "qwen3_5"}
ENGINES |= {
    "windows and experts": lambda: (
        draft(SEEING["windows and experts"](noise=0.05), num_tree_nodes=7),
        SMALL | {"block_size": 4},
    ),
    "shared windows": lambda: (draft(gemma_assistant("gemma4_e"), num_tree_nodes=7), SMALL),
    "hybrid self": lambda: (draft(SEEING["hybrid self"](), 4, disable_bonus_tokens=True), SMALL | {"block_size": 4}),
    "hybrid tree": lambda: (draft(tiny("qwen3_5_moe", noise=0.05), num_tree_nodes=7), SMALL),
    "hybrid head": lambda: ({"method": "mtp", "num_speculative_tokens": 2, "num_tree_nodes": 7}, SMALL),
}
FAMILY_OF["sinks and MXFP4"] = "gpt_oss"
ENGINES["sinks and MXFP4"] = lambda: (draft(head("eagle3", "3.1", tiny("gpt_oss")).folder, num_tree_nodes=7), SMALL)
# The heads share the code that grows chains and trees, so they take turns. `test_heads.py` has each with both.
for (method, layouts), nodes in zip(LAYOUTS.items(), itertools.cycle([None, 7])):
    ENGINES[f"{method} {'tree' if nodes else 'chain'}"] = lambda method=method, layout=layouts[1], nodes=nodes: (
        draft(head(method, layout, tiny()).folder, num_tree_nodes=nodes),
        SMALL,
    )
# Each of these shares its options with its plain engine. In the others the weights are float32.
BFLOAT16 = {"dtype": "bfloat16"}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
MODEL_OPTIONS = {
    "draft tree": BFLOAT16 | LORA,
    "suffix": BFLOAT16 | {"quantization": "int4", "kv_cache_dtype": "fp8"},
    "recycle": {"dtype": "float16", "quantization": "int8"},
    "windows and experts": BFLOAT16,
    "shared windows": BFLOAT16,
    "sinks and MXFP4": BFLOAT16,
}
FORMAT_OF = {}
if "SDJAX_TEST_REQUESTS" in os.environ:
    for family in FAMILIES:
        FAMILY_OF[family] = family
        ENGINES[family] = lambda family=family: (draft(tiny(family, noise=0.05), num_tree_nodes=7), SMALL)
        MODEL_OPTIONS[family] = (
            {} if family.startswith("qwen3_5") else BFLOAT16 | ({} if "moe" in family or family == "gpt_oss" else LORA)
        )
    for form, family in zip(FORMATS, itertools.cycle(["llama", "qwen2"])):
        FORMAT_OF[form], FAMILY_OF[form], MODEL_OPTIONS[form] = form, family, BFLOAT16
        ENGINES[form] = ENGINES[family]
    FAMILY_OF["int4 experts"], MODEL_OPTIONS["int4 experts"] = "qwen3_moe", MODEL_OPTIONS["suffix"]
    FAMILY_OF["int8 experts"], MODEL_OPTIONS["int8 experts"] = "granitemoe", MODEL_OPTIONS["recycle"]
    ENGINES |= {"int4 experts": ENGINES["qwen3_moe"], "int8 experts": ENGINES["granitemoe"]}
    ENGINES["gguf"] = lambda: (AUTO | {"model": quantized("llama", ("Q8_0",), vocab_size=256)[0]}, SMALL)


def random_request(rng, stems, loras):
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
    params = SamplingParams(seed=rng.getrandbits(32), max_tokens=most, min_tokens=least, **values)
    return {"prompt_token_ids": prompt}, params, rng.choice([None, *loras]) if loras else None


def with_images(request, rng, placeholder):
    """Puts images at fixed places, so that prompts which share a stem may still differ in an image alone."""
    given, params, lora = request
    prompt = given["prompt_token_ids"][:12]
    places = [place for place in (10, 3) if place < len(prompt)]
    for place in places:
        prompt.insert(place, placeholder)
    images = [drawn(16, 16, seed=rng.randrange(2)) for _ in places]
    params = dataclasses.replace(params, max_tokens=min(params.max_tokens, 14), min_tokens=min(params.min_tokens, 14))
    return {"prompt_token_ids": prompt, "multi_modal_data": {"image": images}}, params, lora


def tighten(core, built, slots, rng):
    """Limits below those that the programs were compiled for need no new programs."""
    tokens, drafter = (
        rng.choice([4, 7, 16, 32]),
        dataclasses.replace(built.drafter, pause_at=rng.choice([None, None, 2, 4])),
    )
    limits = dataclasses.replace(built, tokens=tokens, num_pages=slots // built.page_size, drafter=drafter)
    if limits.window:  # The least is what one request needs for its next token.
        limits = dataclasses.replace(limits, window_pages=limits.window_pages_for(CONTEXT, rng.choice([1, 30, 80])))
    core.scheduler.limits = core.scheduler.policy.limits = limits
    core.async_scheduling = rng.random() < 0.5
    core.restart()


def make_fickle(planner, depths, rng):
    """The planner's decisions follow the clock. Here it runs, and is then overruled at random."""
    choose, share = planner.choose_setting, planner.nodes_to_verify

    def any_choice(traffic):
        choose(traffic)
        setting = Setting(planner._has_model_free and rng.random() < 0.8, rng.choice([*depths, depths[-1]]))
        planner.best = setting._replace(depth=0) if rng.random() < 0.2 else setting  # It then explores on one sequence.
        return setting

    def any_share(gains, *load):
        return np.array(
            [
                rng.choice([own, rng.randint(0, most), most])
                for own, most in zip(share(gains, *load), (gains > 0).sum(1), strict=True)
            ]
        )

    planner.choose_setting, planner.nodes_to_verify = any_choice, any_share


def update_to_same_weights(llm):
    """A pre-quantised checkpoint takes no update, so its requests are only recomputed."""
    if core_of(llm).runner.programs.target.prequantized_tensors():
        llm.llm_engine.reset_prefix_cache(reset_running_requests=True)
        return
    tensors = load_file(f"{llm.llm_engine.model_config.model}/model.safetensors")
    llm.update_weights({name: value for name, value in tensors.items() if name.endswith("model.norm.weight")})


def drive_streams(llm, requests, rng, seen):
    """The chunks of each request, read from several streams at random, with the odd interruption."""
    waiting, streams, chunks = collections.deque(enumerate(requests)), {}, [[] for _ in requests]
    while waiting or streams:
        event = rng.random()
        if waiting and (not streams or event < 0.2):
            index, (prompt, params, lora) = waiting.popleft()
            streams[index] = llm.stream(prompt, params, lora_request=lora)
        elif event > 0.99:
            streams.pop(rng.choice(list(streams))).close()
        elif event > 0.988:
            llm.sleep(level=1)
            llm.wake_up()
        elif event > 0.984:
            llm.reset_prefix_cache()
        elif event > 0.98:
            update_to_same_weights(llm)
        elif chunk := next(streams[index := rng.choice(list(streams))], None):
            chunks[index].append(chunk)
        else:
            del streams[index]
    return chunks


def drive_engine(llm, requests, rng, seen):
    """Requests are added and aborted between steps, and kept through sleeps and changes of the weights."""
    engine, waiting, running, chunks = (
        llm.llm_engine,
        collections.deque(enumerate(requests)),
        [],
        [[] for _ in requests],
    )
    for turn in itertools.count(1):
        if not waiting and not engine.has_unfinished_requests():
            return chunks
        event = rng.random()
        if waiting and (not running or event < 0.3):
            index, (prompt, params, lora) = waiting.popleft()
            running.append(engine.add_request(str(index), prompt, as_deltas(params), lora_request=lora))
        elif turn % 40 == 0:
            engine.abort_request(running.pop(rng.randrange(len(running))))
            seen["LLMEngine aborted"] += 1
        elif event > 0.99:
            engine.sleep(level=1, mode="keep")
            engine.wake_up()
        elif event > 0.98:
            engine.reset_prefix_cache(reset_running_requests=True)
        elif event > 0.97:
            update_to_same_weights(llm)
        else:
            for chunk in engine.step():
                assert chunk.request_id in running
                chunks[int(chunk.request_id)].append(chunk)
                if chunk.finished:
                    running.remove(chunk.request_id)


def drive_async(llm, requests, rng, seen):
    """Eight consumers at a time. After its first chunk, one may leave, abort its request, or pause the engine."""
    engine, chunks = AsyncLLM(llm.llm_engine), [[] for _ in requests]
    deeds = rng.sample(["leave", "abort", "pause keep", "pause keep", "pause wait"] + [""] * 14, 19)
    deeds.append("pause abort")  # The last request has few others beside it.
    clears, sleeps = ([rng.random() < 0.5 for _ in requests] for _ in range(2))
    room, pausing = asyncio.Semaphore(8), asyncio.Lock()

    async def pause(mode, index):
        async with pausing:
            await engine.pause_generation(mode=mode, clear_cache=clears[index])
            if sleeps[index]:
                await engine.sleep(mode="keep")
                await engine.wake_up()
            await engine.resume_generation()
        seen["AsyncLLM paused"] += 1

    async def consume(index, deed):
        prompt, params, lora = requests[index]
        outputs = engine.generate(prompt, as_deltas(params), str(index), lora_request=lora)
        async with room, contextlib.aclosing(outputs):
            chunks[index].append(await anext(outputs))
            if deed == "leave":
                return
            if deed == "abort":
                await engine.abort(str(index))
            elif deed:
                await pause(deed.removeprefix("pause "), index)
            chunks[index] += [chunk async for chunk in outputs]
            assert chunks[index][-1].finished

    async def consume_all():
        await asyncio.wait_for(asyncio.gather(*itertools.starmap(consume, enumerate(deeds))), 600)

    with contextlib.closing(engine):
        asyncio.run(consume_all())
    return chunks


def as_deltas(params):
    return dataclasses.replace(params, output_kind=RequestOutputKind.DELTA)


DRIVERS = (drive_streams, drive_engine, drive_async)


@pytest.mark.parametrize("name", quick_among(ENGINES, "draft tree"))
@pytest.mark.matrix_except("ngram", "draft tree", "sinks and MXFP4")
@pytest.mark.apart
def test_every_request_equals_its_solo_plain_run(name):
    check_random_workloads(name)


@pytest.mark.full
def test_the_bits_are_the_same_in_programs_that_xla_has_optimised():
    """`make test-all` runs this under XLA's default flags, which users have."""
    check_random_workloads("draft tree")


@mock.patch.object(vision_plan, "_MAX_ADDED_WORK", 1)  # A draft model that equals the target then sees too.
def check_random_workloads(name):
    (config, options), rng, seen = ENGINES[name](), random.Random(name), collections.Counter()
    family = FAMILY_OF.get(name, "llama")
    base = with_mtp_head(family, 256)[0] if name == "hybrid head" else tiny(family)
    base = with_mxfp4_experts(base)[0] if name == "sinks and MXFP4" else base
    folder = with_tokenizer(exported(base, FORMAT_OF[name])[0] if name in FORMAT_OF else base)
    folder = SEEING[name]() if name in SEEING else folder
    shared = MODEL_OPTIONS.get(name, {})
    if name == "gguf":
        shared = BFLOAT16 | {"tokenizer": folder, "skip_tokenizer_init": False}
        folder = quantized("llama", vocab_size=256)[0]
    if not sums_in_one_order(choose_backend()):  # In 16 bits, rounding would then exceed the tolerance for logprobs.
        shared = shared | {"dtype": "float32"}
    loras = [LoRARequest(str(n), n, adapter(base, n)) for n in (1, 2, 3) if "enable_lora" in shared]
    llm = small_llm(
        folder, config, max_model_len=CONTEXT, num_gpu_blocks_override=100, **{"all_buckets": True} | options | shared
    )
    plain, built = plain_llm(folder, **shared), core_of(llm).scheduler.limits
    if depths := core_of(llm).runner.buckets.depths:
        make_fickle(core_of(llm).scheduler.policy.planner, depths, random.Random(0))
        pauses = random.Random(0)  # Drafting pauses while the drafter's programs compile.
        core_of(llm).precompiler.can_draft = lambda: pauses.random() < 0.9
    for turn in range(REQUESTS // 20):
        tighten(core_of(llm), built, (CONTEXT, 160, CONTEXT, 400)[turn % 4], rng)  # the smallest pool forces preemption
        stems = [rng.choices(range(2, rng.choice([6, 256])), k=rng.randint(10, 75)) for _ in range(3)]
        requests = [random_request(rng, stems, loras) for _ in range(20)]
        if name in SEEING:
            placeholder = core_of(llm).runner.programs.target.config.vision.image_token_id
            requests[::2] = [with_images(request, rng, placeholder) for request in requests[::2]]
        drive = DRIVERS[turn % 3]
        for (prompt, params, lora), chunks in zip(requests, drive(llm, requests, rng, seen), strict=True):
            (expected,) = plain.generate(prompt, params, use_tqdm=False, lora_request=lora)
            parts = [output for chunk in chunks for output in chunk.outputs]
            if chunks and chunks[-1].finished and all(part.finish_reason != "abort" for part in parts):
                for output in expected.outputs:
                    assert_same_output(joined(chunks, output.index), output)
                assert_same_logprobs(chunks[0].prompt_logprobs, expected.prompt_logprobs)
                if promises_same_bits(llm):
                    assert [joined(chunks, output.index) for output in expected.outputs] == expected.outputs
                    assert chunks[0].prompt_logprobs == expected.prompt_logprobs
                    seen["had the same bits"] += 1
                seen["finished"] += 1
                seen[drive.__name__] += 1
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
    assert all(seen[drive.__name__] for drive in DRIVERS)
    assert seen["LLMEngine aborted"] and seen["AsyncLLM paused"]
    assert seen["hit the prefix cache"] or name == "plain"
    assert name not in SEEING or all(encoder.tiles_encoded for encoder in core_of(llm).runner.encoders)
    assert stats.num_accepted_tokens or name == "plain"
    assert stats.draft_acceptance_rate == 1 or "self" not in name
