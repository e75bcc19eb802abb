"""What can be checked of the compiled step without timing it, and without a GPU."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import pytest

from sdjax.cache.paged import Paging
from sdjax.engine.buckets import Shape
from sdjax.engine.programs import Programs
from sdjax.models import Checkpoint
from sdjax.models.loading import load_decoder
from sdjax.ops.backend import Backend
from sdjax.spec import DraftModel
from sdjax.spec.setup import RowFormat
from tests.helpers import draft, generate, greedy, ids, small_llm, tiny


def an_h100():
    if jax.__version_info__ < (0, 11):
        return contextlib.nullcontext()
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def counted_loops_only(jaxpr):
    """False if the GPU would meet a loop or branch that depends on data. Pallas kernels may have them."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jax.extend.core.jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [inner[platforms.index(None)]]
        elif name in ("while", "cond"):
            return False
        if name != "pallas_call" and not all(map(counted_loops_only, inner)):
            return False
    return True


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [Shape(4, 4, 1, True), Shape(256, 32, 8, False)], ids=["decode", "mixed"])
def test_the_real_step_lowers_for_cuda(shape, dtype):
    import jax.extend

    checkpoint, proposer = (
        Checkpoint(tiny("qwen2", hidden_size=448, num_attention_heads=7, num_key_value_heads=1)),
        DraftModel(3),
    )
    model = load_decoder(checkpoint, checkpoint.config(), jnp.dtype(dtype), Backend("gpu", "pallas"), "auto")
    leaves, structure = jax.tree.flatten(model)
    programs = Programs(structure, structure, proposer, Paging(8, 64), True, 32)
    cache, state = jax.eval_shape(programs.allocate, leaves, leaves)
    requests, orders = RowFormat(512, 16, proposer).unused(8), jnp.zeros((8, 3), jnp.int32)
    step = jax.jit(functools.partial(programs.joined, shape=shape), donate_argnums=(2, 3, 4))
    with an_h100():
        traced = step.trace(leaves, leaves, cache, requests, state, orders)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()

    assert set(re.findall(r"custom_call @([\w$.]+)", text)) == {"__gpu$xla.gpu.triton"}  # so no host callback
    assert counted_loops_only(traced.jaxpr.jaxpr)
    pools = re.findall(r"%arg\d+: tensor<1024x1x2x64x\w+>( \{[^}]*\})?", text[text.index("@main") :].split("\n")[0])
    assert len(pools) == 4
    assert all("aliasing_output" in pool or "buffer_donor" in pool for pool in pools)


@pytest.mark.parametrize("options", [{}, {"kernels": "reference"}, {"like_gpu": True}], ids=str)
def test_no_program_copies_a_pool(options):
    """That is what would make a step's time grow with the pool."""
    llm = small_llm(tiny(), draft(tiny()), dtype="bfloat16", num_gpu_blocks_override=20_000, **options)
    generate(llm, [ids(20)], greedy(8))
    one_layer = 20_000 * 16 * 2 * 2 * 16 * 2
    for (name, *_), program in llm._engine.runner.compiler._executables.items():
        usage = program.memory_analysis()
        fresh = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        assert (fresh > one_layer / 2) == (name == "allocate"), name
