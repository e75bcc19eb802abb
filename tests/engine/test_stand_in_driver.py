"""The real engine on JAX's CUDA client, over a stand-in for the driver: its memory, its launches, sleep and wake."""

import functools
import json

import pytest

from sdjax.bench.estimate import Estimate
from sdjax.bench.shapes import SHAPES
from sdjax.platform.gpu_specs import GPU_SPECS
from tests.support.stand_in_driver import StandInDriver, engines, why_unavailable

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))

CARD, T4 = GPU_SPECS["rtx4090"], GPU_SPECS["t4"]
USED_MIB = (400, 2200, 3400)  # The first is only the process's own context.
RESERVE_MIB = 768
ONE_GRAPH = {"graphs": 1, "kernels": 0}
# The vocabulary keeps its size, by which XLA chooses how to sort and to reduce the logits.
TINY = SHAPES["Llama-3.2-1B"] | {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2**18}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return StandInDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def folder(fields):
        path = tmp_path_factory.mktemp("model")
        (path / "config.json").write_text(json.dumps(fields))
        return str(path)

    eagle3 = TINY | {"draft_vocab_size": 32_000, "eagle_aux_hidden_state_layer_ids": [0, 0, 0]}
    return {"target": folder(TINY), "head": folder(eagle3)}


@pytest.fixture(scope="module")
def beside(driver, folders):
    """Gives the report of an engine with the default allocator, on a card of which so many MiB are in use.

    JAX starts only once in a process, so each figure has a process of its own. Those share out the steps to count,
    each of which takes long to compile.
    """
    auto = {"method": "auto", "model": folders["head"], "num_speculative_tokens": 3}
    chain = {"model": folders["target"], "num_speculative_tokens": 3}
    work = {3400: (chain, [1]), 2200: (chain, [1, 8]), 400: (auto, [64])}
    sizes = {"max_num_seqs": 64, "max_model_len": 512, "num_gpu_blocks_override": 1024}

    @functools.cache
    def report(used_mib):
        if used_mib == 2200:
            report(3400)  # That stores the program for one request.
        config, requests = work[used_mib]
        options = {"model": folders["target"], "speculative_config": config, **sizes}
        return driver.run(engines.sampled_steps, CARD, used_mib, requests=requests, **options)

    return report


@pytest.fixture(scope="module")
def sleeper(driver, folders):
    options = {"model": folders["target"], "gpu_memory_utilization": 1}
    return driver.run(engines.sleep_and_wake, CARD, USED_MIB[0], others_mib=USED_MIB, **options)


def test_a_sampled_step_with_drafts_is_one_graph_launch(beside):
    assert beside(3400)["kernels"] == "triton"
    assert beside(3400)["steps"]["1"] == {"launches": ONE_GRAPH, "was_compiled": True}


@pytest.mark.matrix
def test_it_is_still_one_when_another_process_loads_it_from_the_store(beside):
    assert beside(2200)["steps"]["1"] == {"launches": ONE_GRAPH, "was_compiled": False}


@pytest.mark.matrix
def test_it_is_one_for_8_requests_with_a_draft_model(beside):
    assert beside(2200)["steps"]["8"]["launches"] == ONE_GRAPH


@pytest.mark.matrix
def test_it_is_one_for_64_requests_with_auto_and_a_head(beside):
    assert beside(400)["steps"]["64"]["launches"] == ONE_GRAPH


@pytest.mark.parametrize("used_mib", USED_MIB[::-1])
@pytest.mark.matrix_except("3400")
def test_the_default_allocator_takes_its_share_but_leaves_the_driver_its_reserve(beside, used_mib):
    unshared = 0.1 * CARD.memory_bytes / 2**20 - used_mib
    free = beside(used_mib)["free_mib"]
    assert free >= RESERVE_MIB
    assert free == pytest.approx(max(RESERVE_MIB, unshared), abs=32)


@pytest.mark.parametrize("used_mib", USED_MIB)
def test_sleep_modes_allocator_leaves_the_driver_its_reserve(sleeper, used_mib):
    assert RESERVE_MIB <= sleeper["free_mib_when_full"][str(used_mib)] < RESERVE_MIB + 32


def test_an_estimate_leaves_the_same_reserve(sleeper, folders):
    estimate = Estimate.of(folders["target"], CARD, gpu_memory_utilization=1).summary()
    assert estimate["kv_cache_tokens"] == sleeper["kv_cache_tokens"]
    assert any("other programs and the driver leave free" in line for line in sleeper["warnings"])


def test_sleep_hands_the_memory_back_to_the_driver_and_waking_takes_it_again(sleeper):
    free = sleeper["free_mib"]
    assert RESERVE_MIB <= free["started"] < 4000
    assert free["asleep"] == pytest.approx(CARD.memory_bytes / 2**20 - USED_MIB[0], abs=16)
    assert free["awake"] == pytest.approx(free["started"], abs=16)
    assert sleeper["keeps_weights"]


@pytest.mark.matrix
def test_an_embedding_on_the_host_takes_none_of_the_card_and_a_step_is_still_one_graph(driver, folders, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"tie_word_embeddings": False}))
    options = {"speculative_config": {"model": folders["head"], "num_speculative_tokens": 2}, "max_num_seqs": 1}
    roomy = Estimate.of(str(tmp_path), CARD, **options).summary()
    options["gpu_memory_utilization"] = (roomy["weight_bytes"] + roomy["reserved_bytes"]) / CARD.memory_bytes
    report = driver.run(engines.embedding_on_host, CARD, USED_MIB[0], model=str(tmp_path), **options)
    estimate = Estimate.of(str(tmp_path), CARD, **options).summary()
    assert report["mapped_mib"] == estimate["host_bytes"] / 2**20 > 30
    assert report["kv_cache_tokens"] == estimate["kv_cache_tokens"]
    assert report["taken_mib"] < report["device_mib"] + report["mapped_mib"] / 2
    assert report["launches"] == report["launches_after"] == ONE_GRAPH
    assert report["keeps_values"]


@pytest.mark.matrix
def test_a_t4_gets_float16_and_the_reference_at_once_as_estimated(driver, folders):
    report = driver.run(engines.plain_step, T4, USED_MIB[0], model=folders["target"])
    assert (report["dtype"], report["kernels"], report["imports_triton"]) == ("float16", "reference", False)
    (line,) = report["warnings"]
    assert "runs in float16 on the reference kernels" in line
    for compiles in (False, True):
        sizing = Estimate.of(folders["target"], T4, compiles).sizing
        target = sizing.programs.target
        assert (target.dtype, target.backend.kernels) == ("float16", "reference")
        assert sizing.cache_tokens == report["kv_cache_tokens"]


@pytest.mark.matrix
def test_a_card_times_its_tilings_once_and_then_takes_a_quantised_step_in_one_graph(driver, folders):
    first, second = (driver.run(engines.tuned_step, CARD, USED_MIB[0], model=folders["target"]) for _ in range(2))
    assert (first["timed"], second["timed"]) == (4, 0)
    assert first["tilings"] == second["tilings"] == [["product of int4 in groups of 32, 16 rows", [16, 64, 4, 3, 4]]]
    assert first["launches"] == ONE_GRAPH
