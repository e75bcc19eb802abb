import json
import shutil
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sdjax import SamplingParams
from sdjax.frontend import peft
from sdjax.lora.request import LoRARequest
from sdjax.models import load_model
from tests.support.adapters import adapter, peft_logits, peft_logprobs
from tests.support.helpers import (
    assert_idle,
    copy_of,
    draft,
    greedy,
    ids,
    ngram,
    quick_among,
    shared_llm,
    small_llm,
    tiny,
)

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
SCORED = greedy(10, logprobs=0, prompt_logprobs=0)
TENSORS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def request(folder, number=1):
    return folder and LoRARequest(f"adapter-{number}", number, folder)


def run(llm, prompts, params, loras):
    return llm.generate([{"prompt_token_ids": one} for one in prompts], params, use_tqdm=False, lora_request=loras)


def scores(result):
    """Returns all its tokens, and the logprob of each but the first."""
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return tokens, [entry[token].logprob for token, entry in zip(tokens[1:], entries, strict=True)]


def assert_equal_to_peft(llm, base, folders, tolerance=2e-4):
    prompts = [ids(11 + 7 * index) for index in range(len(folders))]
    loras = [request(folder, number) for number, folder in enumerate(folders, 1)]
    for folder, lora, result in zip(folders, loras, run(llm, prompts, SCORED, loras), strict=True):
        tokens, ours = scores(result)
        assert result.lora_request is lora
        assert ours == pytest.approx(peft_logprobs(base, folder, tokens), abs=tolerance)
        assert not folder or ours != pytest.approx(peft_logprobs(base, None, tokens), abs=0.2)


@pytest.mark.parametrize("family", quick_among(["llama", "qwen3_5", "gemma4_e", "muse_glimmer", "qwen2"], "llama"))
@pytest.mark.matrix_except("llama")
def test_adapters_equal_pefts_alone_and_in_a_batch_with_the_base_and_more_adapters_than_slots(family):
    base = tiny(family)
    llm = shared_llm(base, **LORA)
    patterns = {"rank_pattern": {"v_proj": 8}, "alpha_pattern": {r"layers\.1\..*q_proj": 3}, "use_rslora": True}
    partial = adapter(base, 1, target_modules=r"(?!.*vision).*\.(q|v|down)_proj", **patterns)
    assert_equal_to_peft(llm, base, [adapter(base)])
    assert_equal_to_peft(llm, base, [adapter(base), None, partial, adapter(base, 2), None, adapter(base)])
    assert_idle(llm)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen2", {"like_gpu": True}), ("gemma4", {}), ("granite", {"tensor_parallel_size": 2})],
)
@pytest.mark.matrix_except("llama-*")
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_of_the_head_equals_pefts_under_speculation(family, options):
    """Qwen's head is tied, Gemma's is capped, and Granite's is scaled."""
    base = tiny(family)
    folders = [adapter(base, target_modules=["lm_head"]), None, adapter(base, 1, target_modules=["v_proj", "lm_head"])]
    llm = small_llm(base, draft(base, num_tree_nodes=6), **LORA, **options)
    assert_equal_to_peft(llm, base, folders)
    for folder, result in zip(
        folders, run(llm, [ids(9)] * 3, greedy(16), list(map(request, folders, (1, 2, 3)))), strict=True
    ):
        tokens = result.outputs[0].token_ids
        assert peft_logits(base, folder, ids(9) + tokens)[8:].argmax(1).tolist() == tokens
    assert llm.spec_stats().num_accepted_tokens > 20


@pytest.mark.parametrize("start", ["mica", "nora"])
def test_starts_that_leave_the_base_alone_are_plain_adapters(start):
    assert_equal_to_peft(shared_llm(tiny(), **LORA), tiny(), [adapter(tiny(), init_lora_weights=start)])


@pytest.mark.matrix
def test_adapters_work_on_a_sharded_base_with_copied_heads_in_a_gpus_steps():
    base = tiny(num_attention_heads=8)
    llm = small_llm(base, ngram(), like_gpu=True, tensor_parallel_size=4, **LORA)
    assert_equal_to_peft(llm, base, [adapter(base), None, adapter(base, 1)])


@pytest.mark.matrix
def test_adapters_work_on_a_quantised_base(tmp_path):
    rounded = copy_of(tiny(), tmp_path)
    tensors = load_model(tiny(), quantization="int4").tensors()
    save_file({name: np.array(value) for name, value in tensors.items()}, f"{rounded}/model.safetensors")
    assert_equal_to_peft(small_llm(tiny(), quantization="int4", **LORA), rounded, [adapter(rounded), None])


@pytest.mark.matrix
def test_a_seed_gives_the_same_text_with_a_drafter_through_preemption_and_sleep():
    loras = [request(adapter(tiny(), seed, lora_alpha=1), seed + 1) for seed in range(3)] + [None]
    prompts, params = [ids(20)] * 4, SamplingParams(seed=3, max_tokens=40)
    expected = [result.outputs[0].token_ids for result in run(shared_llm(tiny(), **LORA), prompts, params, loras)]
    assert len(set(map(tuple, expected))) == 4

    llm = small_llm(tiny(), draft(tiny(), num_tree_nodes=6), num_gpu_blocks_override=8, max_model_len=64, **LORA)
    engine, texts = llm.llm_engine, {}
    for number, lora in enumerate(loras):
        engine.add_request(str(number), {"prompt_token_ids": ids(20)}, params, lora_request=lora)
    for step in range(1000):
        texts |= {output.request_id: output.outputs[0].token_ids for output in engine.step()}
        if step == 5:
            llm.sleep(mode="keep")
            llm.wake_up()
    assert [texts[str(number)] for number in range(4)] == expected
    assert llm.spec_stats().num_accepted_tokens > 20


def test_no_cache_is_shared_between_adapters_or_versions_and_loading_compiles_nothing(tmp_path, compilations):
    llm, folder = shared_llm(tiny(), **LORA), tmp_path / "adapter"

    def cached_and_text(lora):
        (result,) = run(llm, [ids(40)], greedy(), lora)
        return result.num_cached_tokens, result.outputs[0].token_ids

    shutil.copytree(adapter(tiny()), folder)
    base, first = cached_and_text(None), cached_and_text(request(folder))
    compilations.clear()
    assert cached_and_text(request(folder)) == (32, first[1])
    shutil.copy(Path(adapter(tiny(), 1)) / TENSORS, folder)
    second = cached_and_text(request(folder))
    assert (base[0], first[0], second[0]) == (0, 0, 0)
    assert len({tuple(text) for _, text in (base, first, second)}) == 3
    shutil.rmtree(folder)
    assert cached_and_text(request(folder)) == (32, second[1])
    assert cached_and_text(request(adapter(tiny(), r=8), 2))[0] == 0
    assert compilations == []

    engine = llm.llm_engine
    assert engine.list_loras() >= {1, 2}
    assert (engine.remove_lora(2), engine.remove_lora(2), 2 in engine.list_loras()) == (True, False, False)


def test_one_call_reads_each_adapter_once():
    llm = shared_llm(tiny(), **LORA)
    loras = [LoRARequest("a", 1 + index % 2, adapter(tiny(), index % 2), load_inplace=True) for index in range(8)]
    with mock.patch.object(peft, "list_tensors", wraps=peft.list_tensors) as reads:
        run(llm, [ids(4)] * 8, greedy(1), loras)
    assert reads.call_count == 2


def test_arrays_are_an_adapter_and_are_copied_at_once():
    llm, stored = shared_llm(tiny(), **LORA), load_file(Path(adapter(tiny())) / TENSORS)
    arrays = {name.removeprefix("base_model.model."): jnp.array(value) for name, value in stored.items()}
    lora = LoRARequest("policy", 7, arrays, peft_config={"lora_alpha": 8})
    for array in arrays.values():
        array.delete()
    tokens, ours = scores(run(llm, [ids(9)], SCORED, lora)[0])
    assert ours == pytest.approx(peft_logprobs(tiny(), adapter(tiny()), tokens), abs=2e-4)
    zeros = LoRARequest("policy", 7, {name: 0 * value for name, value in stored.items()})
    assert scores(run(llm, [ids(9)], SCORED, zeros)[0]) == scores(run(llm, [ids(9)], SCORED, None)[0])


def test_a_stream_of_requests_for_a_loaded_adapter_does_not_starve_another():
    llm = shared_llm(tiny(), **LORA)
    first, second, third = (request(adapter(tiny(), seed), seed + 1) for seed in range(3))
    loras = [first, second, third, *[first, second] * 20]
    prompts = [{"prompt_token_ids": ids(3, seed)} for seed in range(len(loras))]
    results = llm.generate(prompts, [greedy(4 + index % 5) for index in range(len(loras))], False, lora_request=loras)
    order = np.argsort([result.metrics.first_scheduled_time for result in results]).tolist()
    assert 2 < order.index(2) <= 2 + llm.llm_engine.info.max_num_seqs


def changed(folder, tmp_path, tensors=dict, **config):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    save_file(tensors(load_file(tmp_path / TENSORS)), tmp_path / TENSORS)
    return tmp_path


def without(part):
    return lambda tensors: {name: value for name, value in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: adapter(tiny(), r=16), "rank 16, more than max_lora_rank=8"),
        (lambda path: changed(adapter(tiny()), path, r=2), "rank 4, but its config says r=2"),
        (lambda _: adapter(tiny(seed=1), target_modules=["lm_head"]), "other weights for"),
        (lambda _: adapter(tiny(vocab_size=260), target_modules=["lm_head"]), r"is \(260, 64\), but \(256, 64\)"),
        (lambda _: adapter(tiny(), target_modules=["embed_tokens"]), "embed_tokens"),
        (lambda _: adapter(tiny(), use_dora=True), "use_dora is not supported"),
        (lambda _: adapter(tiny(), modules_to_save=["norm"]), "modules_to_save is not supported"),
        (lambda _: adapter(tiny(hidden_size=32)), r"down_proj is \(32, 96\), but \(64, 96\) in .*made for"),
        (lambda _: adapter(tiny(num_hidden_layers=3)), r"layers\.2\.mlp\.down_proj is no layer of"),
        (lambda _: adapter(tiny(num_hidden_layers=1), target_modules=["q_proj"]), r"lacks model\.layers\.1\."),
        (lambda path: changed(adapter(tiny()), path, without(f"{Q}.lora_B")), "q_proj has lora_A alone"),
        (lambda path: changed(adapter(tiny()), path, lora_alpha=1e30), "not finite"),
        (lambda path: changed(adapter(tiny()), path, init_lora_weights="pissa_niter_4"), "have changed the base"),
        (lambda path: changed(adapter(tiny()), path, peft_type="IA3"), "peft_type is 'IA3'"),
        (lambda path: changed(adapter(tiny()), path, rank_pattern={"(": 2}), "rank_pattern must map"),
        (lambda _: tiny(), "has no adapter_config.json"),
    ],
)
def test_a_wrong_adapter_is_refused_by_name_before_anything_runs(make, message, tmp_path):
    llm = shared_llm(tiny(), **LORA)
    with pytest.raises(ValueError, match=f"lora_request 1: the adapter 'adapter-1' is refused: .*{message}"):
        run(llm, [ids(4)] * 2, greedy(), [None, request(make(tmp_path))])
    assert_idle(llm)


@pytest.mark.parametrize(
    ("stated", "fits"),
    [("org/Llama-3.1-8B", True), ("other/Meta-Llama-3.1-8B-Instruct-AWQ", True), ("org/Mistral-7B-v0.3", False)],
)
def test_an_adapter_for_another_model_of_the_same_shapes_is_refused(stated, fits, tmp_path, monkeypatch):
    engine = shared_llm(tiny(), **LORA).llm_engine
    base = "org/Llama-3.1-8B-Instruct"
    monkeypatch.setitem(vars(engine.adapters._reader), "base", base)
    folder = changed(adapter(tiny()), tmp_path, base_model_name_or_path=stated)
    if not fits:
        with pytest.raises(ValueError, match=f"made for the base {stated}, not {base}"):
            engine.add_lora(request(folder))
    assert engine.add_lora(LoRARequest("a", 1, folder, None if fits else base))


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="needs an engine with enable_lora=True"):
        run(shared_llm(tiny()), [ids(4)], greedy(), request(adapter(tiny())))
    with pytest.raises(ValueError, match="2 prompts but 1 lora_request"):
        run(shared_llm(tiny(), **LORA), [ids(4)] * 2, greedy(), [None])
    for arguments, message in [
        (("", 1, "a"), "lora_name"),
        (("a", 0, "a"), "lora_int_id"),
        (("a", 1, {"b": 1}), "int"),
    ]:
        with pytest.raises(ValueError, match=message):
            LoRARequest(*arguments)
