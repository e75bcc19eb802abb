from sdjax import plot


def test_speedups_are_drawn_in_order_of_size_and_names_stay_text(tmp_path):
    figure = plot.speedups({r"$\nonsense$": {32: 1.0, 1: 2.5}}, "Batch size")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 2.5], [32, 1.0]]
    figure.savefig(tmp_path / "plot.png")  # which would raise if the name were read as maths
