"""The report's charts stay readable for logs of any size."""

import itertools
import math

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from torch_sparsegrad._command.report import make_figure

pytestmark = pytest.mark.cpu_only
STRENGTHS = [0, 0.5, 1, 2, 4, 8, 16]
CLOSE_AUCS = [0.79 + 1e-5 * i for i in range(7)]
SWEEPS = {
    "none": [],
    "no weights": [0] * 7,
    "a few weights": [12, 5, 2, 0, 0, 0, 0],
    "nearly equal": [70, 70, 70, 70, 68, 66, 60],
    "within a decade": [1_048_576, 1_040_000, 1_001_000, 930_000, 800_000, 610_000, 400_000],
    "two decades": [88_000, 30_000, 7500, 2700, 1100, 520, 290],
    "nine decades": [10**9, 10**7, 10**5, 1000, 10, 1, 0],
}


def rendered(examples, sweep=(), title="A log"):
    points = min(examples, 40)
    curve = [(examples * i // points, 0.45 + 0.1 / i) for i in range(1, points + 1)]
    figure = make_figure(title, curve, sweep)
    FigureCanvasAgg(figure).draw()
    return figure


def tick_labels(axis):
    """Returns the labels that are drawn. An axis also keeps some beyond its ends."""
    low, high = axis.get_view_interval()
    ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
    return [label for place, label in ticks if low <= place <= high]


def assert_ticks_are_readable(axes):
    for axis in (axes.xaxis, axes.yaxis):
        labels = tick_labels(axis)
        assert len({label.get_text() for label in labels}) == len(labels) >= 2
        assert axis.get_offset_text().get_text() == ""
        for first, second in itertools.combinations(labels, 2):
            # Labels side by side need three characters (30 pixels) between them to read apart.
            box = first.get_window_extent().padded(30 if axis is axes.xaxis else 5)
            assert not box.overlaps(second.get_window_extent()), (first, second)


@pytest.mark.parametrize("examples", [1, 8, 1900, 160_000, 195_000, 20_000_000, 4_373_472_329])
def test_the_learning_curves_tick_labels_do_not_overlap(examples):
    learning, _ = rendered(examples, [(1, 100, 0.7)]).axes
    assert_ticks_are_readable(learning)


@pytest.mark.parametrize("counts", SWEEPS.values(), ids=SWEEPS)
def test_tick_labels_do_not_overlap_for_any_sweep(counts):
    figure = rendered(45_840_617, list(zip(STRENGTHS, counts, CLOSE_AUCS, strict=False)))
    assert len(figure.axes) == (2 if counts else 1)
    for axes in figure.axes:
        assert_ticks_are_readable(axes)


def test_a_long_title_and_the_name_of_every_strength_fit():
    title = "Trained on the log " + "part-00000-3f2a9c1e" * 8
    figure = rendered(1000, [(l1, 70, 0.7) for l1 in range(30)], title)
    names = figure.axes[1].get_legend().get_texts()
    assert [name.get_text() for name in names] == list(map(str, range(30)))
    for text in [*figure.texts, *names]:
        assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())


def test_a_single_point_is_visible():
    (line,) = rendered(1).axes[0].lines
    assert line.get_marker() != "None"


def test_an_empty_chart_says_why():
    learning, size = rendered(0, [(1, 70, math.nan)]).axes
    assert "Too few examples" in learning.texts[0].get_text()
    assert "AUC is undefined" in size.texts[0].get_text()
