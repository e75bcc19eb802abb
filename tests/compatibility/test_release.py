"""What the release (commit 55b998b) offered still works. `stored/` holds what it wrote; see `record.py`.

A failure here is a break for users: mend the code, and leave this folder as it is.
"""

import dataclasses
import importlib.metadata
import importlib.util
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from sdjax import LLM, SamplingParams, StructuredOutputsParams, spec
from sdjax.cli import main
from sdjax.config import Options
from sdjax.core.build import EngineConfig
from sdjax.core.runner.sizing import size_engine
from sdjax.frontend.model_files import ModelFiles
from sdjax.frontend.sharing import draft_scope
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops import backend
from sdjax.ops.linear import QuantizedMatrix
from sdjax.text.prompts import Prompt
from tests.compatibility import programs, surface
from tests.compatibility.programs import METHODS, MODEL, SMALL, STORED, STORED_STEPS
from tests.support.helpers import copy_of, timed_as_a_large_model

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


# These were deleted on purpose. The changelog has the upgrade step of each that the manual showed.
GONE = {"sdjax.spec.Recycle": {"shared"}, "sdjax.config.SpeculativeConfig": {"quantized"}}
RENAMED = {("grow", "network"): "expansion"}  # The manual never showed this method.
# The public name takes further forms, and passes a call in the released one on to this function.
OVERLOADED = {"sdjax.bench.compare": "sdjax.bench.comparison.compare_contenders"}
GONE_OPTIONS = [
    *("ngram_prompt_lookup_min", "ngram_prompt_lookup_max", "speculative_disable_by_batch_size"),
    *("speculative_max_model_len", "speculative_model_quantization", "speculative_disable_mqa_scorer"),
    *("use_v2_block_manager", "disable_logprobs", "swap_space", "task", "enable_prompt_adapter", "calculate_kv_scales"),
]
GONE_FLAGS = {f"--{no}{name.replace('_', '-')}" for name in GONE_OPTIONS for no in ("", "no-")}
# Every command line that was valid still means the same.
WIDENED = {
    "serve": {
        "--api-key": {"values": "+", "default": None, "required": False},
        "--served-model-name": {"values": "+", "default": None, "required": False},
        "argument 1": {"values": "?", "default": None, "required": False},
    }
}


@quick
@pytest.mark.parametrize("path", NAMES)
def test_a_public_name_keeps_its_members_and_parameters(path):
    current = surface.describe(OVERLOADED.get(path, path))
    gone = GONE.get(path, set())
    assert NAMES[path].keys() - current.keys() == gone
    for member, released in NAMES[path].items():
        if released is not None:
            kept = [[RENAMED.get((member, name), name), *rest] for name, *rest in released if name not in gone]
            assert not list(broken_calls(kept, current[member])), member


@quick
@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    current = surface.arguments(command)
    kept = {flag: released for flag, released in FLAGS[command].items() if flag not in GONE_FLAGS}
    assert {flag: current.get(flag) for flag in kept} == kept | WIDENED.get(command, {})
    assert not current.keys() & GONE_FLAGS
    assert not [flag for flag in current.keys() - FLAGS[command].keys() if current[flag]["required"]]


@quick
def test_the_extras_and_the_version_exist():
    import sdjax

    extras = importlib.metadata.metadata("sdjax").get_all("Provides-Extra")
    assert {"cuda", "structured", "serve", "plot", "notebooks", "test"} <= set(extras)
    assert sdjax.__version__


def parsed(**keywords):
    return Options.parse(
        {"model": MODEL, "skip_tokenizer_init": True, "num_gpu_blocks_override": 64} | SMALL | keywords
    )


def engine_config_of(options):
    files = ModelFiles.read(options)
    return EngineConfig.of(options, files.checkpoint, files.config, backend.choose_backend(options.kernels))


def effects(**keywords):
    """Describes the engine that these keywords give. It is sized from outlines, so nothing is loaded or compiled."""
    options = dataclasses.replace(parsed(**keywords), load_format=SHAPES_ONLY)
    engine_config = engine_config_of(options)
    target, drafter, proposer = engine_config.load_target(), engine_config.load_drafter(), engine_config.proposer
    sizing = size_engine(options, target, drafter, proposer, None)
    assert not sizing.problem
    limits = sizing.limits.drafter
    return {
        "dtype": target.dtype.name,
        "int8": isinstance(target.head, QuantizedMatrix),
        "kernels": target.backend.kernels,
        "processed logprobs": sizing.programs.processed_logprobs,
        "most logprobs": sizing.buckets.tops[-1],
        "context": sizing.limits.max_model_len,
        "limits": sizing.limits,
        "sources": proposer.source_proposers if proposer else (),
        "proposers": [type(source).__name__ for source in proposer.source_proposers] if proposer else [],
        "network": type(drafter).__name__,
        "int8 drafter": isinstance(getattr(drafter, "head", None), QuantizedMatrix),
        "planned": limits.planned_depth is not None,
        "depth": limits.depth,
        "nodes": limits.nodes,
        "pauses at": limits.pause_at,
        "draft context": proposer.draft_model.max_length if limits.absorbs else None,
        "bonus": sizing.programs.bonus,
        "standard sampler": bool(proposer and proposer.distribution_size),
    }


def speculation(**keys):
    return {"speculative_config": keys}


# Each has keywords, and some of their effects.
OPTIONS = [
    *(({"dtype": name}, {"dtype": "bfloat16"}) for name in ("auto", "bfloat16", jnp.bfloat16)),
    *(({"dtype": name}, {"dtype": "float16"}) for name in ("half", "float16", torch.float16)),
    *(({"dtype": name}, {"dtype": "float32"}) for name in ("float", np.float32)),
    ({"quantization": "int8"}, {"int8": True}),
    ({"quantization": "none"}, {"int8": False}),
    ({"kernels": "reference"}, {"kernels": "reference"}),
    ({"kernels": "triton"}, {"kernels": "triton" if importlib.util.find_spec("triton") else "reference"}),
    ({"logprobs_mode": "raw_logprobs"}, {"processed logprobs": False}),
    ({"logprobs_mode": "processed_logprobs"}, {"processed logprobs": True}),
    *(({"max_model_len": length}, {"context": 512}) for length in (-1, None)),
    ({"max_logprobs": -1}, {"most logprobs": 256}),
    ({"max_logprobs": 0}, {"most logprobs": 0}),
    ({"speculative_config": "auto"}, {"proposers": ["Suffix", "Recycle"], "planned": True}),
    *((speculation(method=name), {"proposers": [name.title()]}) for name in ("ngram", "suffix", "recycle")),
    (speculation(method="eagle3", model=STORED / "eagle3"), {"network": "Eagle3Layers"}),
    (speculation(method="medusa", model=STORED / "medusa"), {"proposers": ["Medusa"]}),
    (speculation(method="mlp_speculator", model=STORED / "mlp_speculator"), {"proposers": ["MLPSpeculator"]}),
    (
        speculation(model="ngram", prompt_lookup_min=1, prompt_lookup_max=2, disable_by_batch_size=2),
        {"sources": (spec.Ngram(8, 1, 2),), "pauses at": 2},
    ),
    (speculation(method="auto", adaptive=False, num_tree_nodes=3), {"planned": False, "nodes": 3}),
    (
        speculation(method="draft_model", model=MODEL, quantization="int8", max_model_len=32),
        {"proposers": ["DraftModel"], "int8 drafter": True, "draft context": 32},
    ),
    (
        speculation(model=MODEL, rejection_sample_method="standard", disable_bonus_tokens=True),
        {"standard sampler": True, "bonus": False},
    ),
    (
        speculation(model=MODEL, rejection_sample_method="coupled", draft_tensor_parallel_size=1),
        {"standard sampler": False, "bonus": True, "int8 drafter": False},
    ),
]
NO_EFFECT = dict.fromkeys(
    ["disable_chunked_mm_input", "disable_custom_all_reduce", "enforce_eager", "trust_remote_code"], True
) | {
    "compilation_config": 0,
    "distributed_executor_backend": "mp",
    "limit_mm_per_prompt": {"image": 0},
    "max_lora_rank": 16,
    "model_impl": "auto",
    "tokenizer_mode": "auto",
}
SWITCHED_OFF = dict.fromkeys(["enable_expert_parallel", "enable_lora", "enable_prompt_embeds"], False) | {
    "cpu_offload_gb": 0,
    "data_parallel_size": 1,
    "hf_overrides": {},
    "kv_cache_dtype": "auto",
    "logits_processors": [],
    "pipeline_parallel_size": 1,
    "runner": "auto",
}
OLDER_DRAFT = {"speculative_model": MODEL, "num_speculative_tokens": 2, "speculative_draft_tensor_parallel_size": 1}
OPTIONS += [
    (OLDER_DRAFT, {"proposers": ["DraftModel"], "depth": 2}),
    ({"speculative_model": "[ngram]"}, {"proposers": ["Ngram"]}),
]


@pytest.mark.parametrize(("keywords", "expected"), OPTIONS, ids=[next(iter(keywords)) for keywords, _ in OPTIONS])
def test_an_options_value_keeps_its_effect(keywords, expected):
    found = effects(**keywords)
    assert {name: found[name] for name in expected} == expected


@quick
@pytest.mark.parametrize("name", [*GONE_OPTIONS, "device"])
def test_a_deleted_option_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"option '{name}' is not supported"):
        parsed(**{name: 1})


def test_idle_options_change_nothing():
    assert effects(**NO_EFFECT, **SWITCHED_OFF, kernels="auto") == effects()


@pytest.mark.parametrize("shares", [False, True])
def test_model_free_drafters_share_between_requests_only_if_they_may(shares):
    options = parsed(**speculation(method="auto", share_between_requests=shares))
    first, second = (draft_scope(options, Prompt(None, [1]), number) for number in range(2))
    assert (first == second) == shares


@pytest.mark.parametrize("load_format", ["auto", "safetensors", "dummy"])
def test_every_load_format_but_dummy_reads_the_stored_weights(load_format):
    loaded = engine_config_of(parsed(load_format=load_format, kernels="reference")).load_target().tensors()
    stored = load_file(f"{MODEL}/model.safetensors")["lm_head.weight"].astype(np.float32)
    assert np.array_equal(loaded["lm_head.weight"], stored) == (load_format != "dummy")


def test_generation_config_chooses_whose_sampling_defaults_count(tmp_path):
    def defaults(model, choice):
        return ModelFiles.read(parsed(model=model, generation_config=choice)).sampling_defaults

    cool = copy_of(MODEL, tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.5}))
    assert defaults(cool, "auto") == defaults(MODEL, cool) == {"temperature": 0.5}
    assert defaults(cool, "vllm") == defaults(cool, MODEL) == {}


def test_an_engine_with_vllms_idle_and_older_keywords_drafts_and_keeps_its_text():
    with LLM(MODEL, **SMALL, **NO_EFFECT, **SWITCHED_OFF, **OLDER_DRAFT) as llm:
        (result,) = llm.generate(programs.PROMPT, SamplingParams(temperature=0, max_tokens=20), use_tqdm=False)
        assert result.outputs[0].token_ids == RESULTS["texts"][0][0][0]
        assert llm.spec_stats().num_accepted_tokens


@quick
@pytest.mark.parametrize("kernels", ["avx512_bf16", "avx512", "avx2", "portable"])
def test_a_cpu_build_is_chosen_by_its_name_where_it_can_run(kernels, monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        monkeypatch.setattr(backend, "_is_built", lambda name: True)
        assert engine_config_of(parsed(kernels=kernels)).backend.kernels == kernels
        monkeypatch.setattr(backend, "_is_built", lambda name: name != kernels)
        with pytest.raises(ValueError, match=f"kernels='{kernels}' cannot run on this machine"):
            engine_config_of(parsed(kernels=kernels))
    with pytest.raises(ValueError, match=rf"\b{kernels}\b"):
        LLM(MODEL, skip_tokenizer_init=True, kernels="none of them")


@quick
def test_keywords_that_are_switched_off_are_accepted():
    nothing = dict.fromkeys(["extra_args", "logits_processors", "truncate_prompt_tokens"])
    assert SamplingParams(n=2, flat_logprobs=False, output_kind=None, **nothing).n == 2
    off = {"disable_additional_properties": False, "disable_fallback": False, "structural_tag": None}
    assert StructuredOutputsParams(regex="a", **off).regex == "a"


@quick
def test_a_seed_keeps_its_text():
    assert programs.texts()[0] == RESULTS["texts"]


@pytest.mark.parametrize("config", ["auto", {"model": MODEL, "num_speculative_tokens": 2}], ids=["auto", "draft"])
@pytest.mark.matrix_except("draft")
def test_a_seed_keeps_its_text_under_speculation(config, monkeypatch):
    if config == "auto":
        monkeypatch.setattr(programs, "LLM", lambda model, **keywords: timed_as_a_large_model(LLM(model, **keywords)))
    texts, accepted = programs.texts(config)
    assert texts == RESULTS["texts"]
    assert accepted


def test_a_proposer_of_ones_own_is_given_the_same():
    assert programs.own_proposer() == RESULTS["own proposer"]


@pytest.mark.matrix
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
@pytest.mark.matrix_except("eagle3")
def test_a_stored_drafter_drafts_what_it_did(method):
    drafts, released = programs.stored_drafter(method), RESULTS["drafts"][method]
    assert drafts["tokens"] == released["tokens"]
    assert drafts["probs"] == pytest.approx(released["probs"], abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.matrix_except("medusa")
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
