"""Tiny random checkpoints that transformers writes, its answers on them, and small engines."""

import contextlib
import dataclasses
import functools
import json
import shutil
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import transformers

from sdjax import LLM, SamplingParams
from sdjax.core.runner import sizing
from sdjax.core.runner.buckets import Buckets
from sdjax.ops.backend import choose_backend
from sdjax.ops.cpu import native
from sdjax.platform.control import gpu_branches
from tests.support import arm
from tests.support.tokenizer_kinds import byte_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
CPU_BUILDS = list(dict.fromkeys([*native.INSTRUCTION_SETS, *arm.PROCESSORS]))

# This runs ahead of an example. Users need no torch, and a default KV pool on CPU takes a quarter of the free memory.
MODEST_MACHINE = """
import os, sys, tempfile, psutil
tempfile.tempdir = os.getcwd()  # The other tests' engines have claims on the real memory.
sys.modules["torch"] = None
psutil.virtual_memory = lambda memory=psutil.virtual_memory(): memory._replace(available=2**31)
"""

_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 0.7}
_HYBRID = {
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 20},
    **{"head_dim": 32, "mtp_num_hidden_layers": 1},
}
_GEMMA = {
    **{"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24, "final_logit_softcapping": 4.0},
    **{"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "tie_word_embeddings": False},
}
_UNROUNDED_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": False}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        **{"head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1]},
        **{"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
    },
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 40},
    "gemma4": _GEMMA | {"model_type": "gemma4_text", "attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
    "gemma4_moe": _GEMMA
    | {"model_type": "gemma4_text", "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40},
    "gemma4_e": _GEMMA
    | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 256}
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"layer_types": 2 * _GEMMA["layer_types"]},
    "gemma4_unified": _GEMMA | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True},
    "muse_glimmer": {"model_type": "muse_glimmer_text", "head_dim": 32, "sliding_window": 24, "output_multiplier": 0.8},
    "qwen3_5": _HYBRID | {"model_type": "qwen3_5_text", "attention_bias": True},
    "qwen3_5_moe": _HYBRID
    | {"model_type": "qwen3_5_moe_text", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    | {"shared_expert_intermediate_size": 24},
    "gpt_oss": {
        **{"head_dim": 32, "sliding_window": 24, "swiglu_limit": 1.5, "rope_parameters": _UNROUNDED_YARN},
        **{"num_local_experts": 6, "num_experts_per_tok": 2},
    },
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
}
# A test writes these as the text model of a wrapper, with this small a tower beside it.
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "qwen3_5_moe": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    },
    "muse_glimmer": {"vision_config": _TOWER, "out_hidden_size": 16, "projector_hidden_size": 16},
    "gemma4_e": {"model_type": "gemma4", "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8}},
}

FOLDER = tempfile.TemporaryDirectory(prefix="sdjax-tests-")
transformers.logging.disable_progress_bar()


def tiny(family="llama", seed=0, noise=0.0, **overrides):
    """A checkpoint's folder. With `noise` it is a disturbed copy, whose drafts are accepted only in part."""
    return _tiny(family, seed, noise, json.dumps(overrides, sort_keys=True))


@functools.cache
def _tiny(family, seed, noise, overrides):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 512}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    no_ids = {"bos_token_id": None, "eos_token_id": None}
    fields = {"model_type": family} | sizes | no_ids | FAMILIES[family] | json.loads(overrides)
    if family in WRAPPERS:
        fields = {"model_type": family, "text_config": fields, **WRAPPERS[family]}
        fields["tie_word_embeddings"] = fields["text_config"].get("tie_word_embeddings", False)
    config = transformers.AutoConfig.for_model(**fields)
    return saved_with_random_weights(_auto_class(config).from_config(config), seed, noise)


def saved_with_random_weights(model, seed=0, noise=0.0):
    own, disturbance = np.random.default_rng(seed), np.random.default_rng(99)
    scalars = [pair for pair in model.named_buffers() if pair[0].endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        values = 0.15 * (own.normal(size=weight.shape) + noise * disturbance.normal(size=weight.shape))
        weight.data = torch.tensor(
            values + ("norm" in name or "scal" in name) - 2 * ("A_log" in name), dtype=torch.float32
        )
    folder = tempfile.mkdtemp(dir=FOLDER.name)
    model.save_pretrained(folder)
    return folder


def _auto_class(config):
    is_wrapper = hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def copy_of(folder, destination, **config_changes):
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    path = Path(destination) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config_changes))
    return str(destination)


@functools.cache
def with_tokenizer(folder, reverse=False):
    """A copy with a tokenizer that has one token for each byte."""
    copy = copy_of(folder, tempfile.mkdtemp(dir=FOLDER.name))
    byte_tokenizer(reverse).save_pretrained(copy)
    return copy


@functools.cache
def shallow_smol():
    """SmolLM2-135M cut to five layers, for examples that need its tokenizer and widths but not its sense."""
    folder = tempfile.mkdtemp(dir=FOLDER.name)
    transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=5).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@functools.cache
def reference_model(folder, dtype=torch.float32):
    auto = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def reference_logits(folder, tokens, dtype=torch.float32):
    with torch.no_grad():
        return reference_model(folder, dtype)(torch.tensor([list(tokens)])).logits[0].float().numpy()


@functools.cache
def _reference_greedy(folder, prompt, count):
    settings = transformers.GenerationConfig(do_sample=False, max_new_tokens=count, eos_token_id=[], pad_token_id=0)
    tokens = torch.tensor([prompt])
    return (
        reference_model(folder)
        .generate(tokens, settings, attention_mask=torch.ones_like(tokens))[0, len(prompt) :]
        .tolist()
    )


def reference_greedy(folder, prompt, count):
    return list(_reference_greedy(folder, tuple(prompt), count))


def ids(count, seed=0, vocab=256):
    return np.random.default_rng([count, seed]).integers(2, vocab, count).tolist()


def repetitive(count, seed=0):
    return (ids(5, seed) * count)[:count]


def greedy(max_tokens=24, **values):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **values)


def draft(folder, k=3, **keys):
    return {"model": folder, "num_speculative_tokens": k, **keys}


def ngram(k=3, **keys):
    return {"method": "ngram", "num_speculative_tokens": k, "prompt_lookup_min": 1, "prompt_lookup_max": 4, **keys}


def small_llm(folder, speculative_config=None, like_gpu=False, all_buckets=False, fused_rows=(), **options):
    """`like_gpu` runs a GPU's buckets, fused steps, async scheduling, branches and types on any platform.

    The suite's time goes into compiling, so without `all_buckets` each kind of program has only its largest size.
    Fused steps also have those for `fused_rows` requests.
    """
    defaults = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}
    defaults["seed"] = 0  # Otherwise a request with no seed of its own would get other tokens in each run.
    defaults["skip_tokenizer_init"] = not (Path(folder) / "tokenizer.json").exists() and folder not in (SMOL, SMOL_360M)
    choose = Buckets.choose if all_buckets else functools.partial(_largest_buckets, fused_rows)
    with gpu_branches(like_gpu), mock.patch.object(sizing, "Buckets", mock.Mock(choose=choose)):
        return LLM(folder, speculative_config=speculative_config, **defaults | options)


def _largest_buckets(fused_rows, *arguments):
    buckets = Buckets.choose(*arguments)
    kinds = ("tokens", "logits", "draft_prefill", "drafts", "fused", "paused", "logprob_sizes", "tops")
    sizes = {kind: getattr(buckets, kind)[-1:] for kind in kinds}
    sizes["fused"] = (*(one for one in buckets.fused[:-1] if one.requests in fused_rows), *sizes["fused"])
    if buckets.tokens[-1] >= 256:  # To pad every decode step so far would cost more than a second program does.
        sizes["tokens"] = (buckets.tokens[2], buckets.tokens[-1])
    return dataclasses.replace(buckets, **sizes)


def shared_llm(folder, speculative_config=None, like_gpu=False, **options):
    """As `small_llm`, but compiled once for all the tests that ask for it. They must leave it awake and unchanged."""
    llm = _shared_llm(folder, json.dumps([speculative_config, options | {"like_gpu": like_gpu}], sort_keys=True))
    llm.reset_prefix_cache()
    llm.spec_stats(reset=True)
    return llm


@functools.lru_cache(maxsize=24)
def _shared_llm(folder, arguments):
    speculative_config, options = json.loads(arguments)
    return small_llm(folder, speculative_config, **options)


def timed_as_a_large_model(llm):
    """Its planner no longer follows the clock, by which a tiny model's drafts may or may not pay."""
    planner = core_of(llm).scheduler.policy.planner

    def record(load, seconds, *counts):
        type(planner).record(planner, load, 1 + 0.002 * load.tokens + 0.01 * load.passes, *counts)

    planner.record = record
    planner.random = lambda: 1.0
    core_of(llm)._timer.read = lambda *_: None  # Otherwise the clock would decide which steps are asynchronous.
    return llm


def plain_llm(folder, **options):
    """With no speculation, prefix caching or chunking."""
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 256}
    return shared_llm(folder, enable_prefix_caching=False, enable_chunked_prefill=False, **sizes, **options)


def speculation(method, family="llama"):
    configs = {"none": None, "ngram": ngram(), "draft": draft(tiny(family, noise=0.1)), "self": draft(tiny(family))}
    return configs[method]


def metric(llm, name):
    return sum(found.value for found in llm.get_metrics() if found.name == f"vllm:{name}")


def joined(chunks, choice=0):
    """What a stream's chunks add up to for one choice."""
    parts = [output for chunk in chunks for output in chunk.outputs if output.index == choice]
    assert [part.finished() for part in parts] == [False] * (len(parts) - 1) + [True]
    logprobs = None if parts[0].logprobs is None else [entry for part in parts for entry in part.logprobs]
    text, tokens = "".join(part.text for part in parts), [token for part in parts for token in part.token_ids]
    return dataclasses.replace(parts[-1], text=text, token_ids=tokens, logprobs=logprobs)


def assert_same_logprobs(got, expected):
    def table(entries):
        return {(i, token): one for i, entry in enumerate(entries or ()) for token, one in (entry or {}).items()}

    assert (got is None, len(got or ())) == (expected is None, len(expected or ()))
    got, expected = table(got), table(expected)
    assert {key: one.decoded_token for key, one in got.items()} == {
        key: one.decoded_token for key, one in expected.items()
    }
    assert [got[key].logprob for key in expected] == pytest.approx([one.logprob for one in expected.values()], abs=1e-4)
    shifts = [abs(got[key].rank - one.rank) for key, one in expected.items()]
    assert sum(shifts) <= 1 + len(expected) // 50, shifts  # two tokens may nearly tie


def assert_same_output(got, expected):
    assert_same_logprobs(got.logprobs, expected.logprobs)
    assert got.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
    exact = {"logprobs": None, "cumulative_logprob": None}
    assert dataclasses.replace(got, **exact) == dataclasses.replace(expected, **exact)


def assert_same_up_to_a_near_tie(folder, prompt, got, plain, gap):
    """Checks that two greedy texts part only where transformers, in float32, puts both tokens within `gap` of its best.

    The texts cannot be compared after that, so every token of each is held to the same bound.
    """
    assert len(got) == len(plain)
    for tokens in {tuple(got), tuple(plain)}:
        logits = reference_logits(folder, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
        shortfalls = logits.max(1) - logits[np.arange(len(tokens)), list(tokens)]
        assert shortfalls.max() < gap, (got, plain, shortfalls)


def run(llm, prompts, params):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def generate(llm, prompts, params):
    return [result.outputs[0].token_ids for result in run(llm, prompts, params)]


def sums_in_one_order(backend):
    """Whether the order of a token's sums is the same in any batch. Only the CPU kernels see to that."""
    return backend.has_kernel("normalize")


def promises_same_bits(llm):
    target = core_of(llm).runner.programs.target
    return sums_in_one_order(target.backend) and not target.config.is_recurrent


def core_of(llm):
    return getattr(llm, "llm_engine", llm)._core


def assert_idle(llm):
    scheduler = core_of(llm).scheduler
    assert not scheduler.sequences
    assert not scheduler.running
    assert all(pool.num_free == pool.num_pages for pool in scheduler.kv_cache.pools)


@contextlib.contextmanager
def within_memory(most):
    """Fails if Python and NumPy ever hold more new bytes than this within the block."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


def quick_among(values, *chosen):
    """The values of a parameter, with the chosen ones in the quick tier."""
    assert all(value in values for value in chosen)
    return [pytest.param(value, marks=pytest.mark.quick if value in chosen else ()) for value in values]


def backend_or_skip(kernels):
    if kernels in arm.PROCESSORS and kernels not in native.supported():
        return arm.backend(kernels)
    if kernels in native.INSTRUCTION_SETS:
        if jax.default_backend() != "cpu" or kernels not in native.supported():
            pytest.skip(f"this machine cannot run the {kernels} kernels")
        if kernels not in native.installed():
            pytest.skip(f"sdjax was installed without the {kernels} kernels")
    backend = choose_backend(kernels)
    assert kernels in ("auto", backend.kernels)
    return backend
