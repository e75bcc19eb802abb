"""A program is compiled once, and used again only where it would be the same."""

import contextlib
import dataclasses
import gc
import importlib.metadata
import json
import os
import subprocess
import sys
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.config import Options
from sdjax.core.build import EngineConfig
from sdjax.core.compilation import executables, program_keys
from sdjax.core.compilation.compiler import Compiler
from sdjax.core.compilation.program_store import ProgramStore, open_store
from sdjax.core.runner.sizing import size_engine
from sdjax.models import Checkpoint
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import choose_backend, make_mesh
from sdjax.spec import Draft, Proposer
from tests.support.helpers import core_of, draft, generate, greedy, ids, ngram, reference_greedy, small_llm, tiny

pytestmark = pytest.mark.quick

ONES = np.ones(4, np.float32)


@pytest.fixture
def work(empty_caches, monkeypatch):
    """Counts how often a program is traced, and how often XLA compiles one."""
    counted = mock.Mock()
    for step in ("lower", "compile"):
        spy = mock.create_autospec(getattr(executables.Program, step), side_effect=getattr(executables.Program, step))
        counted.attach_mock(spy, step)
        monkeypatch.setattr(executables.Program, step, spy)

    def since_last_time():
        counts = counted.lower.call_count, counted.compile.call_count
        counted.lower.reset_mock()
        counted.compile.reset_mock()
        return counts

    return since_last_time


def as_if_in_a_new_process():
    executables._in_process.clear()


def compiler_for(description="an engine", device=0):
    return Compiler(description, jax.sharding.SingleDeviceSharding(jax.devices()[device]), False, open_store())


def scaled(x, *, factor=2):
    return jnp.tanh(x) * factor


def run_scaled(**keywords):
    np.testing.assert_allclose(compiler_for(**keywords).call(scaled, ONES), 2 * np.tanh(ONES), rtol=1e-6)


def test_engines_share_executables_while_any_holds_them(work, monkeypatch):
    monkeypatch.setenv("SDJAX_CACHE_GB", "0")
    first, second = compiler_for(), compiler_for()
    executable = weakref.ref(first.prepare(scaled, ONES))
    assert second.prepare(scaled, ONES) is executable()
    assert work() == (1, 1)
    del first, second
    gc.collect()
    assert executable() is None


def test_a_stored_program_is_loaded_with_no_tracing_and_other_static_arguments_get_their_own(work):
    run_scaled()
    as_if_in_a_new_process()
    run_scaled()
    assert work() == (1, 1)
    np.testing.assert_allclose(compiler_for().call(scaled, ONES, factor=3), 3 * np.tanh(ONES), rtol=1e-6)
    assert work() == (1, 1)


def test_another_source_file_gives_a_new_program_and_edits_after_the_import_are_not_trusted(
    work, tmp_path, monkeypatch
):
    def import_package():
        monkeypatch.setattr(program_keys, "_TIMES_AT_IMPORT", program_keys._source_times())
        monkeypatch.setattr(program_keys, "_SOURCES", program_keys._read_sources())

    source = tmp_path / "package/deep/module.py"
    source.parent.mkdir(parents=True)
    source.write_text("x = 1")
    monkeypatch.setattr(program_keys, "_PACKAGE", tmp_path / "package")
    import_package()
    run_scaled()
    source.write_text("x = 2")
    os.utime(source, (1, 1))
    for _ in range(2):
        run_scaled()
    assert work() == (3, 1)
    import_package()
    for _ in range(2):
        run_scaled()
    assert work() == (1, 0)  # The trace showed that the code is the same.


@pytest.mark.parametrize("library", program_keys._LIBRARIES)
def test_another_version_gives_a_new_program(library, work):
    run_scaled()
    find = importlib.metadata.distributions

    def upgraded(name):
        return [mock.Mock(version="99")] if name == library else find(name=name)

    with (
        mock.patch.object(program_keys, "_versions", program_keys._versions.__wrapped__),
        mock.patch.object(importlib.metadata, "distributions", upgraded),
    ):
        run_scaled()
    assert work() == (2, 2)


@pytest.mark.parametrize("variable", ["XLA_FLAGS", "TRITON_PTXAS_PATH"])
def test_other_flags_give_a_new_program(variable, work, monkeypatch):
    run_scaled()
    monkeypatch.setattr(program_keys, "_flags", program_keys._flags.__wrapped__)
    monkeypatch.setenv(variable, os.environ.get(variable, "") + " ")
    run_scaled()
    assert work() == (2, 2)


def test_another_setting_of_jax_gives_a_new_program_even_for_an_engine_that_exists(work):
    run_scaled()
    earlier = compiler_for()
    jax.config.update("jax_default_matmul_precision", "highest")
    try:
        earlier.call(scaled, ONES)
    finally:
        jax.config.update("jax_default_matmul_precision", None)
    assert work() == (2, 2)
    with jax.default_matmul_precision("highest"):  # This does not reach the thread that would trace.
        assert compiler_for().prepare(scaled, ONES) is not earlier.prepare(scaled, ONES)
    assert work() == (0, 0)


@pytest.mark.parametrize("change", ["a setting", "a source"])
def test_a_program_is_not_kept_under_a_key_that_went_out_of_date_while_it_was_traced(change, work, empty_caches):
    with contextlib.ExitStack() as undo:

        def disturbed(x):
            if change == "a source":
                undo.enter_context(mock.patch.object(program_keys, "_TIMES_AT_IMPORT", {}))
            else:
                jax.config.update("jax_default_matmul_precision", "highest")
                undo.callback(jax.config.update, "jax_default_matmul_precision", None)
            return x + 1

        assert compiler_for().call(disturbed, ONES)[0] == 2
    assert not compiler_for().is_ready(("disturbed",))


def test_a_program_whose_code_has_been_removed_is_not_taken_for_ready(work, empty_caches):
    run_scaled()
    as_if_in_a_new_process()
    assert compiler_for().is_ready(("scaled",))
    (code,) = empty_caches.glob("code-*")
    code.unlink()
    assert not compiler_for().is_ready(("scaled",))


@pytest.mark.parametrize("source", ["class Own(tuple): pass\nvalue = Own()", "value = lambda: 1", "value = object()"])
def test_code_that_was_made_by_exec_has_no_digest(source):
    exec(source, scope := {})
    with pytest.raises(program_keys.CannotBeKeyed):
        program_keys.digest([scope["value"]])


def test_another_kind_of_processor_gives_a_new_program(work):
    run_scaled()
    with mock.patch.object(program_keys.xla_client, "get_topology_for_devices") as topology:
        topology.return_value.fingerprint.return_value = 1
        run_scaled()
    assert work() == (2, 2)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_another_device_gets_a_program_that_runs_on_it(work):
    run_scaled()
    for _ in range(2):
        as_if_in_a_new_process()
        assert compiler_for(device=1).call(scaled, ONES).devices() == {jax.devices()[1]}
    assert work() == (2, 2)


def key_of_engine(model=None, **changes):
    sizes = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}
    options = Options.parse({"model": model or tiny()} | sizes | changes)
    checkpoint = Checkpoint.of(options)
    backend = dataclasses.replace(choose_backend(options.kernels), mesh=make_mesh(options.tensor_parallel_size))
    engine_config = EngineConfig.of(options, checkpoint, checkpoint.config(), backend)
    target = engine_config.load_target(SHAPES_ONLY)
    drafter = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), engine_config.load_drafter())
    programs = size_engine(options, target, drafter, engine_config.proposer, None).programs
    return program_keys.engine_key(programs.description, backend.placement())


def test_every_config_size_and_option_that_shapes_a_program_is_in_the_key_and_weights_are_not():
    variants = [
        {},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}},
        {"model": tiny("granite")},
        {"model": tiny("granite"), "hf_overrides": {"logits_scaling": 2.0}},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        *[{"kernels": "reference"}] * (choose_backend().kernels != "reference"),
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"max_num_seqs": 3},
        {"max_num_batched_tokens": 16},
        {"max_model_len": 64},
        {"block_size": 8},
        {"num_gpu_blocks_override": 65},
        {"logprobs_mode": "processed_logprobs"},
        {"enable_lora": True},
        {"speculative_config": ngram()},
        {"speculative_config": ngram(prompt_lookup_min=2)},
        {"speculative_config": ngram(disable_bonus_tokens=True)},
        {"speculative_config": draft(tiny())},
        {"speculative_config": draft(tiny(rms_norm_eps=0.01))},
        {"speculative_config": "auto"},
        *[{"tensor_parallel_size": 2}] * (jax.device_count() > 1),
    ]
    keys = [key_of_engine(**variant) for variant in variants]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key_of_engine(tiny(seed=1), seed=5) == keys[0]


GUESS = 0


@dataclasses.dataclass(frozen=True)
class Constant(Proposer):
    def propose(self, weights, state, requests):
        tokens = jnp.full((requests.num_rows, 1), GUESS)
        return Draft(tokens, jnp.ones(tokens.shape), jnp.ones(requests.num_rows, jnp.int32)), state


def test_a_users_proposer_is_traced_each_time_and_compiled_when_what_it_does_has_changed(work, monkeypatch):
    expected = reference_greedy(tiny(), ids(8), 3)

    def accepted():
        llm = small_llm(tiny(), {"proposer": Constant(1)})
        assert generate(llm, [ids(8)], greedy(3)) == [expected]
        return llm.spec_stats().num_accepted_tokens

    assert accepted() == 0
    traced, _ = work()
    monkeypatch.setitem(globals(), "GUESS", expected[1])
    assert accepted() == 1
    assert work() == (traced, 1 if jax.default_backend() == "cpu" else 2)  # A GPU also has the fused step.


def test_equal_code_that_reads_other_arguments_is_another_program(work):
    def pick(first, second, *, place):
        return -(first, second)[place]

    compiler = compiler_for()
    assert [compiler.call(pick, ONES, 2 * ONES, place=place)[0] for place in (0, 1)] == [-1, -2]


def test_a_program_that_calls_python_is_never_stored(work, empty_caches):
    def adding(amount):
        def add(x):
            return jax.pure_callback(lambda x: np.asarray(x) + amount, jax.typeof(x), x)

        return compiler_for(description=object()).call(add, ONES)[0]

    assert [adding(1), adding(2)] == [2, 3]
    assert not list(empty_caches.iterdir())


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "emptied", "another file's contents"])
@pytest.mark.parametrize(("prefix", "compiles"), [("code-", 1), ("scaled-", 0)])
def test_a_damaged_file_is_replaced(damage, prefix, compiles, work, empty_caches):
    run_scaled()
    (file,) = empty_caches.glob(f"{prefix}*")
    compiler_for().call(scaled, ONES, factor=3)
    (other,) = set(empty_caches.glob(f"{prefix}*")) - {file}
    whole = bytearray(file.read_bytes())
    flipped = whole.copy()
    flipped[len(whole) // 2] ^= 4
    versions = {"flipped bit": flipped, "cut short": whole[:-1], "emptied": b""}
    file.write_bytes(versions.get(damage, other.read_bytes()))
    work()
    for expected in ((1, compiles), (0, 0)):
        as_if_in_a_new_process()
        run_scaled()
        assert work() == expected


def test_the_store_keeps_to_its_limit_and_drops_what_was_used_longest_ago(tmp_path):
    store = ProgramStore(tmp_path, 1000)
    for age, key in enumerate("abcd"):
        store.put(key, bytes(200))
        os.utime(tmp_path / key, (age, age))
    assert store.get("a") == bytes(200)
    store.put("e", bytes(200))
    store.put("too large", bytes(1000))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "d", "e"]


def test_a_store_that_cannot_be_written_says_so_once_and_programs_still_run(work, caplog):
    with mock.patch("tempfile.NamedTemporaryFile", side_effect=OSError("No space left on device")):
        run_scaled()
        run_scaled(description="another engine")
    assert caplog.messages == ["Compiled programs will not be kept between runs: No space left on device"]


@pytest.mark.parametrize("stated", ["much", "-1", "nan", "inf"])
def test_a_bad_limit_is_refused(stated, monkeypatch):
    monkeypatch.setenv("SDJAX_CACHE_GB", stated)
    with pytest.raises(ValueError, match=f"SDJAX_CACHE_GB.*{stated}"):
        small_llm(tiny())


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_programs_over_a_mesh_are_loaded_too(work):
    for loads in (False, True):
        as_if_in_a_new_process()
        llm = small_llm(tiny(), tensor_parallel_size=2)
        assert generate(llm, [ids(8)], greedy(4)) == [reference_greedy(tiny(), ids(8), 4)]
        programs = 0 if loads else len(core_of(llm).runner.compiler)
        assert work() == (programs, programs)


JOB = """
import json, sys
import jax, sdjax

events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **more: events.append((event, more)))
llm = sdjax.LLM(sys.argv[1], skip_tokenizer_init=True, max_num_seqs=1, max_num_batched_tokens=1, max_model_len=32)
(result,) = llm.generate({"prompt_token_ids": json.loads(sys.argv[2])}, sdjax.SamplingParams(temperature=0))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
assert abs(jax.jit(lambda x: jax.numpy.sin(x) + 1)(0.0) - 1) < 1e-6
traced = [more["fun_name"] for event, more in events if "sdjax_" in more.get("fun_name", "")]
print(json.dumps([result.outputs[0].token_ids, bool(traced)]))
"""


def test_a_later_process_traces_nothing_shows_no_compiling_and_repairs_flipped_bits(tmp_path):
    def start(**variables):
        environment = os.environ | {"SDJAX_CACHE_DIR": str(tmp_path)} | variables
        command = [sys.executable, "-c", JOB, tiny(), str(ids(3))]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        tokens, has_traced = json.loads(done.stdout)
        assert tokens == reference_greedy(tiny(), ids(3), 16)
        return has_traced, "Compiling" in done.stderr

    assert start() == (True, True)
    jitted = {file: file.read_bytes() for file in tmp_path.glob("programs/jit*lambda*")}
    assert jitted
    for file, contents in jitted.items():
        file.write_bytes(contents[:-9] + bytes([contents[-9] ^ 1]) + contents[-8:])
    assert start() == (False, False)
    assert all(ProgramStore(file.parent, 10**9).get(file.name) for file in jitted)


@pytest.mark.matrix
def test_programs_are_stored_whole_beside_a_cache_that_the_user_has_set_in_jax(tmp_path):
    """XLA would store an executable that came from JAX's cache without its code."""
    for cache in ("first", "second", "second"):
        variables = {
            "SDJAX_CACHE_DIR": str(tmp_path / cache),
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        printed = subprocess.check_output([sys.executable, "-c", JOB, tiny(), str(ids(3))], env=os.environ | variables)
        tokens, has_traced = json.loads(printed)
        assert tokens == reference_greedy(tiny(), ids(3), 16)
    assert not has_traced
    assert list(tmp_path.glob("own/jit*lambda*"))
