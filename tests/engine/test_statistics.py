import re
from unittest import mock

import pytest

from sdjax.frontend import statistics
from sdjax.v1.metrics.reader import Counter, Gauge, Histogram, Vector
from tests.support.helpers import draft, generate, greedy, ids, shared_llm, small_llm, tiny

pytestmark = pytest.mark.quick


def test_metrics_have_vllms_names_and_outlast_a_reset():
    llm = small_llm(tiny(), draft(tiny()))
    for _ in range(2):
        generate(llm, [ids(40)], greedy(21))
        llm.spec_stats(reset=True)
    found = {(one.name.removeprefix("vllm:"), one.labels.get("finished_reason")): one for one in llm.get_metrics()}
    assert {key: one.value for key, one in found.items() if isinstance(one, Counter | Gauge) and one.value} == {
        ("spec_decode_num_drafts", None): 10,
        ("spec_decode_num_draft_tokens", None): 30,
        ("spec_decode_num_accepted_tokens", None): 30,
        ("prompt_tokens", None): 80,
        ("generation_tokens", None): 42,
        ("prefix_cache_queries", None): 80,
        ("prefix_cache_hits", None): 32,
        ("request_success", "length"): 2,
    }
    by_depth, lengths = found["spec_decode_num_accepted_tokens_per_pos", None], found["request_prompt_tokens", None]
    assert (type(by_depth), by_depth.values) == (Vector, [10, 10, 10])
    assert (type(lengths), lengths.sum, lengths.buckets["20.0"], lengths.buckets["50.0"]) == (Histogram, 80, 0, 2)
    assert [found[name, None].count for name in ("time_to_first_token_seconds", "inter_token_latency_seconds")] == [
        2,
        10,
    ]


def test_the_log_line_appears_only_on_request(caplog):
    with mock.patch.object(statistics, "_LOG_SECONDS", 0):
        generate(small_llm(tiny(), draft(tiny()), disable_log_stats=False), [ids(8)], greedy(9))
        lines = [record.message for record in caplog.records if record.name == "sdjax.stats"]
        assert len(lines) == 3
        assert re.search(r"generation: [\d.]+ tokens/s, running: 1.*rate: 1.000, system efficiency: 1.000", lines[1])
        caplog.clear()
        generate(shared_llm(tiny(), draft(tiny()), like_gpu=False), [ids(8)], greedy(9))
        assert not caplog.records
