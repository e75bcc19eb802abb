"""What the release (commit 55b998b) offered still works. `stored/` holds what it wrote; see `record.py`.

A failure here is a break for users: mend the code, and leave this folder as it is.
"""

import importlib.metadata
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from sdjax import LLM, SamplingParams, StructuredOutputsParams
from sdjax.cli import main
from sdjax.models import load_model
from tests.compatibility import programs, surface
from tests.compatibility.programs import METHODS, MODEL, SMALL, STORED, STORED_STEPS

NAMES, FLAGS, RESULTS = (json.loads((STORED / f"{name}.json").read_text()) for name in ("names", "flags", "results"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
quick = pytest.mark.quick


def broken_calls(released, current):
    """What a caller of the released parameters would trip over. New parameters that have defaults are no break."""
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(current)}
    kinds = {kind for _, kind, *_ in current}
    for place, (name, kind, *default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif kind in POSITIONAL and now[name][:2] not in ((place, kind), (place, "POSITIONAL_OR_KEYWORD")):
            yield f"{name} has moved"
        elif default and default != now[name][2]:
            yield f"{name} has another default"
    for name in now.keys() - {one[0] for one in released}:
        if not now[name][2] and not now[name][1].startswith("VAR_"):
            yield f"{name} is new and required"


@quick
@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda a, b=1, new=0, *, c=2: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, *, b=1, c=2: 0, "b has moved"),
        (lambda a, b=0, *, c=2: 0, "b has another default"),
        (lambda a, b=1, *, c=2, new: 0, "new is new and required"),
    ],
)
def test_the_comparison_of_parameters_finds_each_kind_of_break(changed, complaint):
    released = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert list(broken_calls(released, surface.parameters(changed))) == ([complaint] if complaint else [])


@quick
@pytest.mark.parametrize("path", NAMES)
def test_a_public_name_keeps_its_members_and_parameters(path):
    current = surface.describe(path)
    assert not NAMES[path].keys() - current.keys()
    for member, released in NAMES[path].items():
        if released is not None:
            assert not list(broken_calls(released, current[member])), member


@quick
@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    current = surface.arguments(command)
    assert {flag: current.get(flag) for flag in FLAGS[command]} == FLAGS[command]
    assert not [flag for flag in current.keys() - FLAGS[command].keys() if current[flag]["required"]]


@quick
def test_the_extras_and_the_version_exist():
    import sdjax

    extras = importlib.metadata.metadata("sdjax").get_all("Provides-Extra")
    assert {"cuda", "structured", "serve", "plot", "notebooks", "test"} <= set(extras)
    assert sdjax.__version__


OPTIONS = {
    "dtype": ["auto", "half", "float", "float16", "bfloat16", np.float32, jnp.bfloat16, torch.float16],
    "quantization": ["int8", "none"],
    "load_format": ["auto", "safetensors", "dummy"],
    "kernels": ["auto", "reference", "pallas"],
    "generation_config": ["auto", "vllm", MODEL],
    "logprobs_mode": ["raw_logprobs", "processed_logprobs"],
    "max_model_len": [-1, None],
    "max_logprobs": [-1, 0],
    "speculative_config": [
        "auto",
        *({"method": method} for method in ("ngram", "suffix", "recycle")),
        *({"method": method, "model": STORED / method} for method in METHODS),
        {"model": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2, "disable_by_batch_size": 2},
        {"method": "auto", "share_between_requests": False, "adaptive": False, "num_tree_nodes": 3},
        {"method": "draft_model", "model": MODEL, "quantization": "int8", "max_model_len": 32},
        {"model": MODEL, "rejection_sample_method": "standard", "disable_bonus_tokens": True},
        {"model": MODEL, "rejection_sample_method": "coupled", "draft_tensor_parallel_size": 1},
    ],
}
NO_EFFECT = dict.fromkeys(
    [
        *("disable_chunked_mm_input", "disable_custom_all_reduce", "disable_logprobs", "enforce_eager"),
        *("speculative_disable_mqa_scorer", "trust_remote_code", "use_v2_block_manager"),
    ],
    True,
) | {
    "compilation_config": 0,
    "distributed_executor_backend": "mp",
    "limit_mm_per_prompt": {"image": 0},
    "max_lora_rank": 16,
    "model_impl": "auto",
    "swap_space": 4,
    "tokenizer_mode": "auto",
}
SWITCHED_OFF = dict.fromkeys(
    ["calculate_kv_scales", "enable_expert_parallel", "enable_lora", "enable_prompt_adapter", "enable_prompt_embeds"],
    False,
) | {
    "cpu_offload_gb": 0,
    "data_parallel_size": 1,
    "hf_overrides": {},
    "kv_cache_dtype": "auto",
    "logits_processors": [],
    "pipeline_parallel_size": 1,
    "runner": "auto",
    "task": "generate",
}
OLDER = [
    {"speculative_model": "[ngram]", "ngram_prompt_lookup_min": 1, "ngram_prompt_lookup_max": 2},
    {
        "speculative_model": MODEL,
        "num_speculative_tokens": 2,
        "speculative_disable_by_batch_size": 4,
        "speculative_draft_tensor_parallel_size": 1,
        "speculative_max_model_len": 32,
        "speculative_model_quantization": "int8",
    },
]
KEYWORDS = [{name: value} for name, values in OPTIONS.items() for value in values] + [NO_EFFECT, SWITCHED_OFF, *OLDER]


@pytest.mark.parametrize("keywords", KEYWORDS, ids=lambda keywords: next(iter(keywords)))
def test_an_options_value_is_accepted(keywords):
    with LLM(MODEL, skip_tokenizer_init=True, **SMALL | keywords) as llm:
        assert not llm.is_sleeping()


@quick
@pytest.mark.parametrize("kernels", ["avx512_bf16", "avx512", "avx2", "portable"])
def test_a_cpu_build_keeps_its_name(kernels):
    """Whether one can run depends on the machine, so only the list of names is checked."""
    with pytest.raises(ValueError, match=rf"\b{kernels}\b"):
        load_model(MODEL, kernels="none of them")


@quick
def test_keywords_that_are_switched_off_are_accepted():
    nothing = dict.fromkeys(["extra_args", "guided_decoding", "logits_processors", "truncate_prompt_tokens"])
    assert (
        SamplingParams(n=2, best_of=2, flat_logprobs=False, use_beam_search=False, output_kind=None, **nothing).n == 2
    )
    off = {"disable_additional_properties": False, "disable_fallback": False, "structural_tag": None}
    assert StructuredOutputsParams(regex="a", **off).regex == "a"


@quick
def test_a_seed_keeps_its_text():
    assert programs.texts()[0] == RESULTS["texts"]


@pytest.mark.parametrize("config", ["auto", {"model": MODEL, "num_speculative_tokens": 2}], ids=["auto", "draft"])
def test_a_seed_keeps_its_text_under_speculation(config):
    texts, accepted = programs.texts(config)
    assert texts == RESULTS["texts"]
    assert accepted


def test_a_proposer_of_ones_own_is_given_the_same():
    assert programs.own_proposer() == RESULTS["own proposer"]


def test_stepping_by_hand_gives_the_same_steps():
    assert programs.by_hand() == RESULTS["by hand"]


def test_the_gradient_keeps_its_names_and_values():
    assert programs.gradient() == pytest.approx(RESULTS["gradient"], rel=1e-3)


def part_of(current, released):
    """`current`, without the keys that the release did not have."""
    if isinstance(released, dict) and isinstance(current, dict):
        return {key: part_of(current[key], value) for key, value in released.items() if key in current}
    if isinstance(released, list) and isinstance(current, list) and len(current) == len(released):
        return list(map(part_of, current, released))
    return current


def test_routes_and_metrics_keep_their_statuses_and_fields():
    assert part_of(programs.served(), RESULTS["served"]) == RESULTS["served"]


def test_the_command_line_keeps_its_results_and_its_status_for_bad_input(tmp_path):
    (tmp_path / "in").write_text(json.dumps({"prompt": programs.PROMPT}))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    files = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
    assert main(["generate", MODEL, *files, *flags, "--temperature=0", "--max-tokens=20"]) == 0
    ((tokens, text, reason),) = RESULTS["texts"][0]
    released = {"index": 0, "input": {"prompt": programs.PROMPT}, "text": text, "finish_reason": reason}
    released |= {"prompt_tokens": 16, "completion_tokens": len(tokens)}
    assert part_of(json.loads((tmp_path / "out").read_text()), released) == released
    assert main(["generate", MODEL, "a", "--temperature=-1"]) == 2


@pytest.mark.parametrize("method", METHODS)
def test_a_stored_drafter_drafts_what_it_did(method):
    drafts, released = programs.stored_drafter(method), RESULTS["drafts"][method]
    assert drafts["tokens"] == released["tokens"]
    assert drafts["probs"] == pytest.approx(released["probs"], abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_stored_run_of_format_1_opens_whole_and_resumes(method, tmp_path):
    def tensors(root, file):
        return jax.tree.map(lambda value: value.astype(np.float64), load_file(root / method / file))

    opened = programs.resumed(method, tmp_path, STORED_STEPS)
    assert opened.steps == STORED_STEPS
    stored = tensors(STORED, "model.safetensors")
    for name, value in tensors(tmp_path, "model.safetensors").items():
        np.testing.assert_allclose(value, stored[name], rtol=2**-7, atol=1e-6, err_msg=name)

    further = programs.resumed(method, tmp_path, STORED_STEPS + 2)
    assert (further.steps, further.tokens_written) == (STORED_STEPS + 2, opened.tokens_written)
    learned = tensors(tmp_path, "model.safetensors")
    assert learned.keys() == stored.keys()
    change = sum(np.abs(learned[name] - stored[name]).sum() for name in stored)
    assert 0 < change < 0.05 * sum(np.abs(value).sum() for name, value in stored.items() if name.endswith("weight"))
