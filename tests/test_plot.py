import pytest

from sdjax import RequestMetrics, RequestOutput, plot
from sdjax.tracing import DraftNode, TracedStep, TracedToken


def test_speedups_are_drawn_in_order_of_size_and_names_stay_text(tmp_path):
    figure = plot.speedups({r"$\nonsense$": {32: 1.0, 1: 2.5}}, "Batch size")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 2.5], [32, 1.0]]
    figure.savefig(tmp_path / "plot.png")  # which would raise if the name were read as maths


def result(counts, finished=True, rejections=None):
    metrics = RequestMetrics(0, spec_token_acceptance_counts=counts, spec_token_rejection_counts=rejections)
    return RequestOutput("0", None, [1], None, [], finished, metrics)


def test_a_draft_that_was_not_verified_so_far_is_not_rejected():
    never_wrong = result([8, 8, 4, 1, 0], rejections=[0, 0, 0, 0, 0])
    sometimes_wrong = result([8, 4, 1, 0, 0], rejections=[0, 4, 1, 0, 0])
    lines = plot.acceptance({"a": never_wrong, "b": sometimes_wrong}).axes[0].lines
    assert [list(line.get_ydata()) for line in lines] == [[1, 1, 1], [0.5, 0.25]]


def test_acceptance_is_the_share_of_all_drafts_that_got_to_each_depth(tmp_path):
    figure = plot.acceptance({"_a": [result([6, 3, 1, 0, 0]), result([4, 2, 0, 0, 0])], r"$\b$": result([0, 0])})
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 0.5], [2, 0.1], [3, 0]], []]
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [
        "_a (10 drafts)",
        r"$\b$ (0 drafts)",
    ]
    figure.savefig(tmp_path / "plot.png")


@pytest.mark.parametrize(("results", "message"), [([result(None)], "no drafter"), ([], "generate"), (3, "generate")])
def test_acceptance_says_what_it_needs(results, message):
    with pytest.raises(ValueError, match=message):
        plot.acceptance(results)


def test_a_tree_has_a_box_for_each_node_in_the_column_of_its_depth(tmp_path):
    nodes = [
        (r"$\x$", -1, 1, True, False),
        ("b", -1, 1, True, True),
        ("c", 1, 2, True, False),
        ("\n", 0, 2, False, False),
    ]
    draft = tuple(DraftNode(1, text, parent, depth, 0.5, ("A", "B"), *fate) for text, parent, depth, *fate in nodes)
    tokens = TracedToken(1, "b", "draft", ("A",)), TracedToken(2, " e", "correction")
    figure = plot.draft_tree(TracedStep(4, "root", draft, tokens))
    boxes = {
        text.get_text().partition("\n")[0]: (text.get_position(), text.get_bbox_patch().get_label())
        for text in figure.axes[0].texts
    }
    assert boxes == {
        "'root'": ((0, 0), "committed"),
        r"'$\\x$'": ((1, 0), "rejected"),
        r"'\n'": ((2, 0), "not verified"),
        "'b'": ((1, 1), "accepted"),
        "'c'": ((2, 1), "rejected"),
        "' e'": ((2, 2), "correction"),
    }
    figure.savefig(tmp_path / "plot.png")
    with pytest.raises(ValueError, match="one step"):
        plot.draft_tree(None)


def test_a_streams_chunks_count_once_and_one_curve_needs_no_name():
    assert plot.acceptance([result([1, 1], False), result([4, 1])]).axes[0].lines[0].get_xydata().tolist() == [
        [1, 0.25]
    ]
    assert plot.speedups({2: 1.5}, "Draft length").axes[0].lines[0].get_xydata().tolist() == [[2, 1.5]]
