import asyncio
import gc
import subprocess
import sys
from unittest import mock

import psutil
import pytest
from safetensors.numpy import load_file

from sdjax import LLM, AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from sdjax.errors import EngineAsleepError
from sdjax.frontend import llm_engine
from sdjax.lora.request import LoRARequest
from sdjax.models import load_model
from sdjax.replicas import processes
from tests.support.adapters import adapter
from tests.support.fake_core import FakeCore
from tests.support.helpers import (
    copy_of,
    core_of,
    generate,
    greedy,
    ids,
    ngram,
    reference_greedy,
    run,
    shared_llm,
    tiny,
    with_tokenizer,
)
from tests.support.replicas import assert_ends, by_replica, is_gone, process_of
from tests.support.serving import eventually

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 64, "max_model_len": 256}
SEEDED = [SamplingParams(seed=seed, temperature=0.3, max_tokens=60, ignore_eos=True) for seed in range(7)]
PROMPTS = [ids(5 + seed, seed) for seed in range(7)]


def folder():
    return with_tokenizer(tiny())


def replicas(backend="mp", **options):
    return LLM(folder(), dtype="float32", data_parallel_size=2, data_parallel_backend=backend, **SIZES | options)


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="module")
def shared():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", "cpu")
        llm = replicas(enable_lora=True)
    with llm:
        yield llm


def descendants():
    return set(psutil.Process().children(recursive=True))


@pytest.mark.parametrize("backend", ["mp", "ray"])
@pytest.mark.matrix
def test_replicas_give_one_engines_texts_survive_a_kill_and_leave_no_process(backend):
    expected = [result.outputs[0] for result in run(shared_llm(folder()), PROMPTS, SEEDED)]
    before = descendants()
    with replicas(backend, speculative_config=ngram(), seed=0) as llm:
        started = descendants() - before
        assert generate(llm, PROMPTS, SEEDED) == [output.token_ids for output in expected]
        assert min(by_replica(llm, "vllm:spec_decode_num_accepted_tokens")) > 0
        earlier = by_replica(llm, "vllm:generation_tokens")
        first, second = generate(llm, [ids(3)] * 2, SamplingParams(max_tokens=12, ignore_eos=True))
        assert by_replica(llm, "vllm:generation_tokens") == [count + 12 for count in earlier]
        assert first != second

        drafts = llm.spec_stats().num_drafts
        with llm.llm_engine.without_drafter():
            assert generate(llm, PROMPTS, SEEDED) == [output.token_ids for output in expected]
        assert llm.spec_stats().num_drafts == drafts
        assert generate(llm, PROMPTS, SEEDED) == [output.token_ids for output in expected]
        assert llm.spec_stats().num_drafts > drafts

        engine, victim = llm.llm_engine, process_of(llm, 0)
        for number, (prompt, params) in enumerate(zip(PROMPTS, SEEDED, strict=True)):
            deltas = params.clone()
            deltas.output_kind = RequestOutputKind.DELTA
            engine.add_request(str(number), {"prompt_token_ids": prompt}, deltas)
        texts, tokens = [""] * 7, [[] for _ in range(7)]
        while engine.has_unfinished_requests():
            for result in engine.step():
                texts[int(result.request_id)] += result.outputs[0].text
                tokens[int(result.request_id)] += result.outputs[0].token_ids
            if victim and len(tokens[0]) > 10:
                victim.kill()
                victim = None
        assert (texts, tokens) == ([one.text for one in expected], [one.token_ids for one in expected])
        eventually(lambda: by_replica(llm, "sdjax:replica_restarts") == [1, 0], 120)
        earlier = by_replica(llm, "vllm:generation_tokens")
        assert generate(llm, PROMPTS, SEEDED) == [output.token_ids for output in expected]
        assert by_replica(llm, "vllm:generation_tokens")[0] > earlier[0]
        started |= descendants() - before
    assert len(started) >= 2
    assert_ends(started)


def test_a_conversation_returns_to_the_replica_that_has_its_prefix(shared):
    shared.reset_prefix_cache()
    prompts = [ids(100, 1), ids(100, 2)]
    earlier = by_replica(shared, "vllm:prefix_cache_hits")
    run(shared, prompts, greedy(2))
    for prompt in reversed(prompts):
        assert run(shared, [prompt + ids(5)], greedy(2))[0].num_cached_tokens == 96
    assert by_replica(shared, "vllm:prefix_cache_hits") == [count + 96 for count in earlier]


def test_adapters_reach_every_replica(shared):
    loras = [LoRARequest(str(seed), seed + 1, adapter(tiny(), seed % 2)) for seed in range(6)] + [None]
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    one = shared_llm(folder(), enable_lora=True)
    expected = [result.outputs[0].token_ids for result in one.generate(prompts, SEEDED, False, lora_request=loras)]
    for _ in range(2):
        results = shared.generate(prompts, SEEDED, False, lora_request=loras)
        assert [result.outputs[0].token_ids for result in results] == expected


def test_grammars_are_compiled_at_the_replicas(shared):
    params = [greedy(12, structured_outputs=StructuredOutputsParams(regex=f"[a-z]{{{count}}}")) for count in (3, 5, 7)]
    assert generate(shared, PROMPTS[:3], params) == generate(shared_llm(folder()), PROMPTS[:3], params)


def test_an_interrupted_update_reaches_every_replica(shared, monkeypatch):
    link = core_of(shared)._group.replicas[1].link
    call = link.call

    def interrupted(method, *arguments):
        if method == "update_from_staged":
            monkeypatch.undo()
            raise KeyboardInterrupt
        return call(method, *arguments)

    monkeypatch.setattr(link, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        shared.update_weights(load_model(tiny(seed=1)))
    texts = generate(shared, PROMPTS[:2], greedy(8, ignore_eos=True))
    shared.collective_rpc("reload_weights")
    assert texts == [reference_greedy(tiny(seed=1), prompt, 8) for prompt in PROMPTS[:2]]


def test_sleep_and_weights_reach_every_replica_and_paused_requests_go_on(shared):
    engine, new = shared.llm_engine, tiny(seed=1)
    with pytest.raises(ValueError, match="has no tensor 'nothing'"):
        shared.update_weights({"nothing": load_file(f"{new}/model.safetensors")["model.norm.weight"]})
    outputs, version = {}, engine.weight_version
    for number in range(4):
        engine.add_request(str(number), {"prompt_token_ids": PROMPTS[number]}, greedy(40, ignore_eos=True))
    while len(outputs) < 4:
        outputs |= {int(result.request_id): result.outputs[0] for result in engine.step()}
    shared.sleep(level=2, mode="keep")
    assert shared.is_sleeping()
    with pytest.raises(EngineAsleepError):
        engine.step()
    shared.wake_up()
    shared.update_weights(load_model(new))
    while engine.has_unfinished_requests():
        outputs |= {int(result.request_id): result.outputs[0] for result in engine.step()}
    for number, output in outputs.items():
        old = output.weight_versions.count(version)
        assert old
        assert output.token_ids[:old] == reference_greedy(tiny(), PROMPTS[number], old)
        assert old == 40 or output.token_ids[old:] == reference_greedy(
            new, PROMPTS[number] + output.token_ids[:old], 40 - old
        )
    shared.collective_rpc("reload_weights")
    assert generate(shared, PROMPTS[:2], greedy(8, ignore_eos=True)) == [
        reference_greedy(tiny(), one, 8) for one in PROMPTS[:2]
    ]


def test_a_new_replica_has_the_present_weights_adapters_and_sleep(shared):
    new, lora = tiny(seed=1), LoRARequest("one", 1, adapter(tiny(), 0))
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    tensors = {name: array.copy() for name, array in load_file(f"{new}/model.safetensors").items()}
    shared.update_weights(load_model(tiny(seed=2)))
    shared.sleep(level=2)
    shared.wake_up()
    shared.update_weights(tensors)
    for array in tensors.values():
        array[...] = 0  # The trainer goes on with its own.
    expected = shared.generate(prompts, SEEDED, False, lora_request=lora)
    victims = [process_of(shared, number) for number in range(2)]
    shared.sleep()
    for process in victims:
        process.kill()
    eventually(lambda: by_replica(shared, "sdjax:replica_restarts") == [1, 1], 120)
    assert all(isinstance(replica.status.not_ready, EngineAsleepError) for replica in core_of(shared)._group.replicas)
    shared.wake_up()
    results = shared.generate(prompts, SEEDED, False, lora_request=lora)
    assert [result.outputs for result in results] == [result.outputs for result in expected]
    assert generate(shared, PROMPTS[:2], greedy(8, ignore_eos=True)) == [
        reference_greedy(new, one, 8) for one in PROMPTS[:2]
    ]
    shared.collective_rpc("reload_weights")


@pytest.mark.matrix
def test_a_checkpoint_that_has_changed_is_not_mixed_in(tmp_path, caplog):
    with LLM(copy_of(folder(), tmp_path), dtype="float32", data_parallel_size=2, **SIZES) as llm:
        copy_of(tiny(seed=1), tmp_path)
        process_of(llm, 0).kill()
        eventually(lambda: "no longer those that the other replicas have read" in caplog.text, 120)
        assert generate(llm, PROMPTS, SEEDED) == generate(shared_llm(folder()), PROMPTS, SEEDED)
        assert by_replica(llm, "sdjax:replica_alive") == [0, 1]
        llm.update_weights(load_model(tiny(seed=2)))  # Nothing of the files is left then.
        eventually(lambda: by_replica(llm, "sdjax:replica_restarts") == [1, 0])


def test_an_interrupt_and_an_abort_leave_the_replicas_usable(shared, monkeypatch):
    expected = generate(shared_llm(folder()), PROMPTS, SEEDED)
    group, calls = core_of(shared)._group, iter(range(10**6))
    read = group.read

    def interrupted(*arguments):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return read(*arguments)

    monkeypatch.setattr(group, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(shared, PROMPTS, SEEDED)

    async def abort_one_and_finish_the_others():
        llm = AsyncLLM(shared.llm_engine)

        async def one(number):
            async for result in llm.generate({"prompt_token_ids": PROMPTS[number]}, SEEDED[number], str(number)):
                if number == 0 or result.finished:
                    return result.outputs[0].token_ids

        texts = await asyncio.gather(*map(one, range(7)))
        llm.close()
        return texts

    assert asyncio.run(abort_one_and_finish_the_others())[1:] == expected[1:]
    assert shared.llm_engine.load()[:2] == (0, 0)


@pytest.mark.matrix
def test_a_refusal_at_the_start_and_a_dropped_engine_leave_no_process():
    before = descendants()
    with pytest.raises(ValueError, match="exceeds the model's context"):
        replicas(max_model_len=10**6)
    assert descendants() == before
    llm = replicas()
    first, second = descendants() - before
    first.kill()
    eventually(lambda: descendants() - before - {first, second})
    (replacement,) = descendants() - before - {first, second}
    del llm
    gc.collect()
    assert is_gone(second) and is_gone(replacement)


@pytest.mark.matrix
def test_replicas_end_with_a_parent_that_is_killed_and_need_no_main_guard():
    script = f"import sdjax; llm = sdjax.LLM({folder()!r}, data_parallel_size=2, **{SIZES}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        started = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(started) == 2
    assert_ends(started)


def test_a_request_that_fails_every_step_is_aborted_with_the_cause():
    def build(options):
        def script(sequence):
            return [1 // sequence.prompt[0]] * sequence.limit

        return FakeCore(None, script)

    with mock.patch.object(llm_engine, "_build_replica", build), LLM(folder(), data_parallel_size=3) as llm:
        (output,) = run(llm, [[0]], greedy(2))[0].outputs
        assert output.finish_reason == "abort"
        assert "has failed with ZeroDivisionError" in output.error
        assert generate(llm, [[5]] * 3, greedy(2)) == [[0, 0]] * 3


def test_each_replica_gets_its_own_gpus(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    monkeypatch.setattr(processes.cuda, "gpu_count", lambda: 4)
    assert [share["CUDA_VISIBLE_DEVICES"] for share in processes._gpu_shares(2, 2)] == ["7,5", "3,1"]
    with pytest.raises(ValueError, match="needs 6 GPUs, but there are 4"):
        processes._gpu_shares(3, 2)
