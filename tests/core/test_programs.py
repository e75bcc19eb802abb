"""What can be checked of the compiled step without timing it, and without a GPU."""

import pytest

from tests.support.helpers import core_of, draft, generate, greedy, ids, small_llm, tiny


@pytest.mark.parametrize("options", [{}, {"kernels": "reference"}, {"like_gpu": True}], ids=str)
@pytest.mark.matrix_except("{}")
def test_no_program_copies_a_pool_or_the_logits_processors(options):
    """That is what would make a step's time grow with the pool, or with the rows that are not in use."""
    folder, sizes = tiny(vocab_size=32768), {"num_gpu_blocks_override": 20_000, "max_num_seqs": 256}
    llm = small_llm(
        folder, draft(folder), all_buckets=True, dtype="bfloat16", max_num_batched_tokens=256, **sizes | options
    )
    generate(llm, [ids(20)], greedy(8, frequency_penalty=1))
    smallest = min(20_000 * 16 * 2 * 2 * 16 * 2, 256 * 32768 * 4)  # a layer's pool, and the token counts
    for (name, *_), program in core_of(llm).runner.compiler._executables.items():
        usage = program.memory_analysis()
        fresh = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        assert (fresh > smallest / 2) == (name == "allocate"), name
