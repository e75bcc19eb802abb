"""How a card chooses its tilings. The kernels are interpreted, and a rule stands in for the card's clock."""

import dataclasses
import json
import logging
import math

import jax
import jax.numpy as jnp
import pytest

from sdjax.bench.shapes import SHAPES
from sdjax.core.compilation import tuning
from sdjax.core.compilation.program_store import ProgramStore
from sdjax.models import Checkpoint
from sdjax.models.loading.kernel_trials import trials_for
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import Backend
from sdjax.platform.gpu_specs import GPU_SPECS, aot_devices
from tests.support.cards import backend_like, launches_of, needs_cuda_extra

PRODUCT = "product of int4 in groups of 32, 16 rows"


def outline(folder, name, rounding, backend):
    layers = {"num_hidden_layers": 4} | (
        {"layer_types": SHAPES[name]["layer_types"][:4]} if "layer_types" in SHAPES[name] else {}
    )
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | layers))
    files = Checkpoint(str(folder))
    return load_decoder(files, files.config(), jnp.dtype("bfloat16"), backend, SHAPES_ONLY, rounding)


@pytest.fixture
def model(tmp_path):
    return outline(tmp_path, "Qwen3.5-27B", "int4", backend_like("rtx4090"))


@pytest.fixture
def store(tmp_path):
    return ProgramStore(tmp_path / "programs", 2**20)


@pytest.fixture
def card(monkeypatch):
    """Each trial takes five seconds. A product of 64 columns is twice as fast, and four stages gain only 1%."""
    card = type("Card", (), {"timed": [], "now": 0, "is_sound": True})

    def compile_trial(trial, device, backend):
        ((name, tiling),) = backend.tilings
        return None if tiling[1:] == (128, 4, 2, 3) else (name, tiling)

    def seconds(program, operands):
        name, tiling = program
        if name not in card.timed:
            card.timed.append(name)
            card.now += 5
        return 0.5 if name == PRODUCT and tiling[1] == 64 else 0.99 if tiling[3] == 4 else 1

    def check_kernel(name, shape, backend):
        if not card.is_sound:
            raise ArithmeticError("it differs")

    monkeypatch.setattr(tuning, "_compile", compile_trial)
    monkeypatch.setattr(tuning, "_zeros", lambda operands: ())
    monkeypatch.setattr(tuning, "_seconds", seconds)
    monkeypatch.setattr(tuning, "check_kernel", check_kernel)
    monkeypatch.setattr(tuning, "time", type("Clock", (), {"monotonic": lambda: card.now}))
    return card


def test_the_fastest_tiling_is_kept_and_then_runs(model, store, card):
    backend = tuning.tuned_backend(model, False, store)
    assert dict(backend.tilings) == {PRODUCT: (16, 64, 4, 3, 4)}
    trial = trials_for(model, False)[0]
    launches = launches_of(lambda *operands: trial.run(backend, *operands), *trial.operands)
    assert {launch.constants["COLUMNS"] for launch, _ in launches} == {64}

    timed, card.timed = card.timed, []
    assert timed[0] == PRODUCT
    assert tuning.tuned_backend(model, False, store) == backend
    assert card.timed == []


def test_timing_ends_within_its_time_and_is_not_taken_up_again(model, store, card):
    winners = tuning.choose_tilings(model, False, store)
    assert (card.now, len(winners)) == (45, 9)
    assert len(trials_for(model, False)) > 9
    assert tuning.choose_tilings(model, False, store) == winners
    assert card.now == 45


def test_a_winner_that_fails_its_check_gives_way_to_the_default(model, store, card, caplog):
    card.is_sound = False
    with caplog.at_level(logging.WARNING):
        assert tuning.tuned_backend(model, False, store) == model.backend
    assert "the default stays" in caplog.text


def test_a_card_with_no_room_for_a_trial_keeps_the_default(model, store, card, monkeypatch, caplog):
    def refuse(operands):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(tuning, "_zeros", refuse)
    assert tuning.tuned_backend(model, False, store) == model.backend
    assert "could not be timed" in caplog.text


def test_a_replica_that_is_second_to_finish_takes_the_tilings_of_the_first(model, store, card, monkeypatch):
    run_trials, first = tuning._run_trials, []

    def while_another_finishes(trials, backend):
        monkeypatch.setattr(tuning, "_run_trials", run_trials)
        first.extend(tuning.choose_tilings(model, False, store))
        return [tuning.Winner(PRODUCT, (16, 128, 4, 3, 3), 1.05)]

    monkeypatch.setattr(tuning, "_run_trials", while_another_finishes)
    assert tuning.choose_tilings(model, False, store) == first


def test_another_cache_or_card_is_timed_anew_and_nothing_is_timed_that_cannot_be_kept(model, store, card, tmp_path):
    for folder in (None, tmp_path / "config.json/programs"):
        assert tuning.choose_tilings(model, False, ProgramStore(folder, 2**20)) == card.timed == []
    other = outline(tmp_path, "Qwen3.5-27B", "int4", backend_like("rtx3090"))
    for arguments in [(model, False), (model, True), (other, False)]:
        card.timed = []
        assert len(tuning.choose_tilings(*arguments, store)) == len(card.timed) > 0


@pytest.mark.parametrize(
    ("name", "rounding", "kinds"),
    [
        ("Qwen3.5-27B", "int4", {"product", "attention"}),
        ("Qwen3-30B-A3B", "int4", {"product", "experts", "attention"}),
        ("Gemma-4-26B-A4B", None, {"experts", "attention"}),
    ],
)
def test_each_tiling_of_each_trial_changes_what_is_launched(name, rounding, kinds, tmp_path):
    backend = backend_like("h100")
    trials = trials_for(outline(tmp_path, name, rounding, backend), caches_in_fp8=True)
    assert {trial.choice.name.split()[0] for trial in trials} == kinds
    for trial in trials:
        first_of_each = [operand[:1] if isinstance(operand, list) else operand for operand in trial.operands]
        seen = set()
        for tiling in trial.choice.tilings:
            tuned = dataclasses.replace(backend, tilings=((trial.choice.name, tiling),))
            launches = launches_of(lambda *operands, on=tuned, run=trial.run: run(on, *operands), *first_of_each)
            seen.add(str([(one.grid, one.warps, one.stages, one.constants) for one, _ in launches]))
        assert len(seen) >= len(trial.choice.tilings) - 1, trial.choice.name  # A narrow product caps its programs.


@needs_cuda_extra
@pytest.mark.matrix
def test_every_tiling_of_attention_and_of_plain_experts_compiles(tmp_path):
    spec = GPU_SPECS["rtx4090"]
    backend, place = Backend("gpu", "triton", arch=spec.arch), jax.sharding.SingleDeviceSharding(aot_devices(spec)[0])
    for trial in trials_for(outline(tmp_path, "Qwen3-30B-A3B", None, backend), caches_in_fp8=False)[:2]:
        trial = trial._replace(operands=jax.tree.map(lambda array: array.update(sharding=place), trial.operands))
        for tiling in trial.choice.tilings:
            tuned = dataclasses.replace(backend, tilings=((trial.choice.name, tiling),))
            assert tuning._compile(trial, None, tuned) is not None, tiling


def test_a_trial_is_really_compiled_run_and_timed():
    backend = backend_like("rtx4090", cores=2)
    choice = tuning.Trial(
        ("sum", [(1,), (2,), (3,)]), _slow_unless_two, (jax.ShapeDtypeStruct((300, 300), jnp.float32),), ()
    )
    winner = tuning._fastest(choice, backend)
    assert winner.tiling == (2,)
    assert 1 < winner.speedup < math.inf


def _slow_unless_two(backend, x):
    ((_, (number,)),) = backend.tilings
    if number == 3:
        raise ValueError("too much shared memory")
    return x if number == 2 else jax.lax.fori_loop(0, 20, lambda _, y: y @ x, x)
