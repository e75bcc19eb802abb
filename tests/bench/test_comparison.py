import csv
import dataclasses
import itertools
import json
import statistics
from unittest import mock

import jax
import pytest

from sdjax import bench
from sdjax.bench import Question, Report, Timing, comparison
from sdjax.bench.replay_projection import ProjectedStats, ProjectedSteps
from sdjax.cli import main
from sdjax.core import build
from sdjax.core.runner import sizing
from sdjax.outputs import SpecStats
from tests.support import helpers
from tests.support.fake_core import fake_cores, fake_folder, fake_llm
from tests.support.heads import head
from tests.support.helpers import core_of, draft, greedy, small_llm, tiny, with_tokenizer

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}


@pytest.fixture
def engines(monkeypatch):
    """What `compare` has built, as it was before the end. Each has only `small_llm`'s programs."""
    seen = {}
    compare_contenders = comparison.compare_contenders

    def noting(llms, *arguments, **keywords):
        for name, llm in llms.items():
            seen[name] = core_of(llm).runner.target.model()
        return compare_contenders(llms, *arguments, **keywords)

    monkeypatch.setattr(comparison, "compare_contenders", noting)
    monkeypatch.setattr(sizing, "Buckets", mock.Mock(choose=lambda *given: helpers._largest_buckets((), *given)))
    return seen


def test_drafters_are_compared_over_one_copy_of_the_target(engines, tmp_path):
    drafters = {"itself": draft(tiny()), "suffix": {"method": "suffix", "num_speculative_tokens": 3}}
    params = greedy(13, ignore_eos=True)
    with mock.patch.object(build, "load_decoder", wraps=build.load_decoder) as load:
        report = bench.compare(
            with_tokenizer(tiny()), drafters, [("a", "hi"), ("b", "hello")], params, 2, hf_token="secret", **SMALL
        )
    assert load.call_count == 1
    arrays = [jax.tree.leaves(model) for model in engines.values()]
    assert all(a is b is c and a.is_deleted() for a, b, c in zip(*arrays, strict=True))

    rows = {row["name"]: row for row in report.rows if row["task"] == "all"}
    assert list(rows) == ["plain", "itself", "suffix"]
    assert [row["same_outputs"] for row in rows.values()] == [4, 4, 4]
    assert [rows[name]["tokens_per_step"] for name in ("plain", "itself")] == [1, 4]
    assert (rows["itself"]["acceptance_by_depth"], rows["itself"]["verified_by_depth"]) == ([1, 1, 1], [12, 12, 12])
    stats = [timing.stats for timing in report.timings["suffix"]]
    assert stats[:2] == stats[2:]  # It has not kept the first turn's answers.

    report.to_json(tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    written = json.loads(text)
    assert written["rows"] == report.rows
    assert written["versions"]["jax"] == jax.__version__
    assert written["settings"]["engines"]["suffix"]["speculative_config"] == drafters["suffix"]
    assert "secret" not in text


def test_a_head_gets_its_own_shortlist_beside_the_shared_weights(engines):
    config = draft(head("eagle", "authors", tiny()).folder) | {"shortlist_size": 64}
    prompts, params = [("a", helpers.ids(9))], greedy(24, ignore_eos=True)
    shared = bench.compare(tiny(), {"head": config}, prompts, params, skip_tokenizer_init=True, **SMALL)
    assert (engines["plain"].shortlist, engines["head"].shortlist.tokens.size) == (None, 64)
    alone = small_llm(tiny(), config)
    assert shared.timings["head"][0].outputs == helpers.generate(alone, [helpers.ids(9)], params)
    assert shared.timings["head"][0].stats == alone.spec_stats()
    assert alone.spec_stats().num_drafts


def test_an_engine_is_a_contender_and_gets_a_baseline():
    report = bench.compare({"mine": fake_llm(proposers=("Mine",))}, ["hi", "ho"], params=greedy(9))
    assert [(row["name"], row["tokens_per_step"]) for row in report.rows] == [("plain", 8 / 9), ("mine", 8 / 5)]


def test_a_second_turn_follows_each_contenders_own_answer(tmp_path):
    lines = [{"question_id": 81, "category": "writing", "turns": ["a", "b"]}, {"category": "qa", "turns": ["c"]}]
    (tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, lines)))
    llm, asked = fake_llm(), []

    def other(prompts):
        asked.extend(llm.get_tokenizer().batch_decode(prompts, skip_special_tokens=True))
        return Timing(1, 1.0, 1.0, [[1]], texts=["mine"])

    report = bench.compare({"llm": llm, "other": other}, tmp_path / "question.jsonl", params=greedy(3))
    assert report.tasks == ["mt_bench", "mt_bench", "qa"]
    chat = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "mine"), ("user", "b")]]
    rendered = llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert asked[1] == llm.get_tokenizer().decode(rendered, skip_special_tokens=True)


def scripted(seconds):
    """Each call writes 11 tokens, the first in a second, and the rest in the next of these times."""
    times = iter(seconds)
    return lambda prompts: Timing(1, 1.0, next(times), [[0] * 11], 10, ["x"])


def test_spec_benchs_speed_is_the_mean_over_questions_and_the_spread_is_over_turns():
    contenders = {"a": scripted(itertools.repeat(10.0)), "b": scripted([1.0, 2.0, 9.0, 5.0, 5.0, 5.0])}
    questions = [Question("x", ["a", "b"]), Question("x", ["c"])]
    report = bench.compare(contenders | {"reader": fake_llm()}, questions, params=greedy(3), turns=2)
    row = report.rows[1]
    assert row["spec_bench_speedup"] == pytest.approx(statistics.mean([22 / 5, 11 / 10, 22 / 12, 11 / 6]))
    assert row["speedup"] == pytest.approx(60 / 27)
    assert row["speedup_std"] == pytest.approx(statistics.stdev([30 / 12, 30 / 15]))
    assert "2.22 ± 0.35" in str(report)


def test_statistics_alone_make_a_report_in_which_names_stay_text(tmp_path):
    names = ["=1+1", "<script>a</script>", r"_$\nonsense$", 'a,"b"\n|c']
    qa, code = SpecStats(2, 6, 3, 5, 4), SpecStats(1, 4, 4, 5, 1)
    report = Report.from_stats({name: {"qa": qa, r"$\code$": code} for name in names})
    assert [row["tokens_per_step"] for row in report.rows[::4]] == [7 / 4, 5, 12 / 5]
    assert "<script>" not in report._repr_html_()
    assert "tokens/s " not in str(report)
    assert len(str(report).split("\n\n")[0].splitlines()) == 2 + 12
    report.to_csv(tmp_path / "report.csv")
    with (tmp_path / "report.csv").open(newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)][:4] == ["'=1+1", *names[1:]]
    figure = report.plot()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names
    assert [bar.get_width() for bar in figure.axes[0].patches[:3]] == [7 / 4, 5, 12 / 5]
    figure.savefig(tmp_path / "report.png")
    assert Report.from_stats({"a": qa}).rows[0].items() >= dataclasses.asdict(qa).items()


def test_a_report_labels_a_projection_and_a_rule_that_changes_the_text():
    projected = ProjectedStats(SpecStats(num_steps=1), 1.75, ProjectedSteps("H100", 1.0, 2.0))
    shown = str(Report.from_stats({"a": projected, "b": SpecStats(changes_distribution=True)}))
    assert all(part in shown for part in ("1.75", "not measured, for: H100", "b: its acceptance rule changes"))
    assert "a: its" not in shown


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["missing", {"a": "ngam"}], {}, "did you mean 'ngram'"),
        (["missing", ["ngram"]], {}, "drafters must be a dict"),
        (["missing", {"plain": "ngram"}], {}, "names the baseline"),
        (["missing", {"a": "ngram"}], {"turns": 0}, "turns"),
        (["missing", {"a": "ngram"}], {"spec_tokens": 2}, "each drafter's own config"),
        (["missing", {"a": "ngram"}, [3]], {}, "a prompt must be"),
        (["missing", {"a": "ngram"}], {"data_parallel_size": 2, "max_model_len": 64}, "replicas cannot share"),
        ([{"a": "ngram"}], {}, "name the model first"),
        ([{"a": print}, ["hi"]], {}, "takes token ids"),
    ],
)
def test_a_bad_comparison_is_refused_before_a_model_is_loaded(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        bench.compare(*arguments, **keywords)


def test_the_command_takes_several_drafters_and_writes_both_files(tmp_path, capsys):
    drafters = ["-sc", "auto", "-sc", "mine=suffix", "-sc", '{"method": "ngram"}', "-sc.prompt_lookup_max", "3"]
    files = ["--output", str(tmp_path / "a.json"), "--output", str(tmp_path / "a.csv")]
    argv = ["bench", fake_folder(), *drafters, *files, "--limit", "2", "--turns", "2", "--show-text"]
    with fake_cores():
        assert main(argv) == 0
    engines = json.loads((tmp_path / "a.json").read_text())["settings"]["engines"]
    assert {name: engine.get("speculative_config") for name, engine in engines.items()} == {
        "plain": None,
        "auto": {"method": "auto"},
        "mine": {"method": "suffix"},
        "ngram 3": {"method": "ngram", "prompt_lookup_max": 3},
    }
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 1 + 3 * 4
    assert capsys.readouterr().out.count("[mine] ") == 2
    assert main(argv) == 2
    assert "a.json exists" in capsys.readouterr().err
