"""What can be checked of the compiled step without timing it, and without a GPU."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import pytest

from sdjax.config import SpeculativeConfig
from sdjax.engine.buckets import Shape
from sdjax.engine.plan import Limits, Plan
from sdjax.engine.programs import Programs
from sdjax.engine.wire import Orders
from sdjax.models import Checkpoint
from sdjax.models.loading import load_decoder
from sdjax.ops.backend import Backend
from sdjax.spec.methods import choose_drafter
from tests.heads import LAYOUTS, head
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


DECODE, MIXED = Shape(4, 4, 4, 1, True), Shape(256, 32, 264, 8, False)


@pytest.mark.parametrize(
    ("method", "shape", "dtype"),
    [
        *(("draft_model", shape, dtype) for shape in (DECODE, MIXED) for dtype in ("bfloat16", "float32")),
        *((method, Shape(16, 16, 16, 2, True), "bfloat16") for method in LAYOUTS),
        ("auto", Shape(64, 64, 64, 1, True, depth=3), "bfloat16"),
    ],
)
def test_the_real_step_lowers_for_cuda(method, shape, dtype):
    import jax.extend

    if method == "draft_model":
        folder = tiny("qwen2", hidden_size=448, num_attention_heads=7, num_key_value_heads=1)
        keys = draft(folder)
    elif method == "auto":
        folder = tiny()
        keys = {"method": "auto", "model": folder}
    else:
        folder = tiny()
        keys = draft(head(method, LAYOUTS[method][1], folder).folder, num_tree_nodes=7)
    checkpoint, kind = Checkpoint(folder), (jnp.dtype(dtype), Backend("gpu", "pallas"))
    drafter = choose_drafter(SpeculativeConfig.parse(keys), checkpoint.config(), folder, "auto", False)
    models, proposer = (
        (load_decoder(checkpoint, checkpoint.config(), *kind, "auto"), drafter.load(*kind)),
        drafter.proposer,
    )
    limits = Limits(8, 256, 64, 16, 512, nodes=proposer.nodes, scratch=proposer.scratch, observes=proposer.observes)
    programs = Programs(*models, proposer, limits)
    state, orders = jax.eval_shape(programs.allocate)[:4], Orders.pack(Plan([], []), limits)
    step = jax.jit(functools.partial(programs.joined, shape=shape), donate_argnums=(2, 3, 4, 5))
    with an_h100():
        traced = step.trace(*map(jax.tree.leaves, models), *state, orders)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()

    assert set(re.findall(r"custom_call @([\w$.]+)", text)) == {"__gpu$xla.gpu.triton"}  # so no host callback
    assert counted_loops_only(traced.jaxpr.jaxpr)
    pools = re.findall(r"%arg\d+: tensor<1024x\dx2x\d+x\w+>( \{[^}]*\})?", text[text.index("@main") :].split("\n")[0])
    assert len(pools) == {"medusa": 2, "mlp_speculator": 2, "eagle3": 3}.get(method, 4)
    assert all("aliasing_output" in pool or "buffer_donor" in pool for pool in pools)


@pytest.mark.parametrize("options", [{}, {"kernels": "reference"}, {"like_gpu": True}], ids=str)
def test_no_program_copies_a_pool_or_the_rules(options):
    """That is what would make a step's time grow with the pool, or with the rows that are not in use."""
    folder, sizes = tiny(vocab_size=32768), {"num_gpu_blocks_override": 20_000, "max_num_seqs": 256}
    llm = small_llm(
        folder, draft(folder), all_buckets=True, dtype="bfloat16", max_num_batched_tokens=256, **sizes | options
    )
    generate(llm, [ids(20)], greedy(8, frequency_penalty=1))
    smallest = min(20_000 * 16 * 2 * 2 * 16 * 2, 256 * 32768 * 4)  # a layer's pool, and the token counts
    for (name, *_), program in llm._engine.runner.compiler._executables.items():
        usage = program.memory_analysis()
        fresh = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        assert (fresh > smallest / 2) == (name == "allocate"), name
