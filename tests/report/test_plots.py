import io
import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.datasets import load_wine
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

import separa
from oracles.evaluation import ColumnClassifier
from separa.report import plots

X, y = load_wine(return_X_y=True)
SPECIAL_CHARACTER_NAMES = np.array([r"$\frac$ or $5", "_hidden", "two\nlines"])


@pytest.fixture
def ax():
    return Figure().subplots()


def get_y_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def render_texts(ax):
    """Render the figure with warnings as errors, and return its non-empty texts."""
    with warnings.catch_warnings(action="error"):
        ax.figure.savefig(io.BytesIO(), dpi=30)
    return [text.get_text() for text in ax.figure.findobj(Text) if text.get_text()]


def test_plot_confusion_annotates_counts(ax):
    model = separa.GaussianClassifier(reject_label=-1, reject_threshold=0.7)
    result = separa.evaluate(model, X[:, :2], y)
    assert plots.plot_confusion(result, ax) is ax
    shown = np.zeros((3, 4), int)
    for text in ax.texts:
        shown[text.get_position()[::-1]] = int(text.get_text())
    assert shown[:, :3].tolist() == result.confusion.tolist()
    assert shown.sum(axis=1).tolist() == np.bincount(y).tolist()


def test_plot_confusion_shows_most_confused_classes(ax):
    labels = np.arange(600) % 300
    predictions = np.c_[np.where(labels == 299, 170, labels), range(600)]
    plots.plot_confusion(separa.evaluate(ColumnClassifier(), predictions, labels, cv=2), ax)
    names = get_y_labels(ax)
    assert len(names) == 50
    assert {"170", "299"} <= set(names)


def test_plot_confusion_sorts_classes_naturally(ax):
    result = separa.evaluate(GaussianNB(), X, np.array(["s10", "s2", "s1"])[y])
    plots.plot_confusion(result, ax)
    assert get_y_labels(ax) == ["s1", "s2", "s10"]
    diagonal = [t.get_text() for t in ax.texts if t.get_position()[0] == t.get_position()[1]]
    assert diagonal == [str(result.confusion[i, i]) for i in (0, 2, 1)]


def test_plot_pixel_scores_clips_infinity_to_max_finite_score(ax):
    [image] = plots.plot_pixel_scores([[0, 1, 4], [np.inf, 2, 3]], ax).images
    assert image.get_array().tolist() == [[0, 1, 4], [4, 2, 3]]


def test_plot_scatter_draws_every_sample_in_its_class(ax):
    plots.plot_scatter(X, y, ax)
    for label, line in enumerate(ax.lines):
        np.testing.assert_array_equal(line.get_xydata(), X[y == label, :2])
    many_classes_ax = plots.plot_scatter(X, np.arange(178) % 45, Figure().subplots())
    assert sum(len(line.get_xdata()) for line in many_classes_ax.lines) == 178
    assert len({(line.get_color(), line.get_marker()) for line in many_classes_ax.lines}) == 41


def test_plot_spectrum_shows_variance_ratios_or_eigenvalues(ax):
    pca, sulpp = separa.PCA().fit(X), separa.SULPP().fit(X, y)
    assert plots.plot_spectrum(pca, ax).lines[0].get_ydata()[-1] == pytest.approx(1)
    bars = plots.plot_spectrum(sulpp, Figure().subplots()).patches
    assert [bar.get_height() for bar in bars] == pytest.approx(sulpp.eigenvalues_)


def test_plot_ranking_shows_infinite_score_first(ax):
    frame = pd.DataFrame({"weak": X[:, 2], "perfect": y, "good": X[:, 6], "flat": 1.0})
    plots.plot_ranking(separa.FisherSelector(2).fit(frame, y), ax)
    assert get_y_labels(ax) == ["perfect", "good", "weak", "flat"]
    assert np.all(np.diff([bar.get_width() for bar in ax.patches]) < 0)
    assert "∞" in render_texts(ax)


def test_plot_path_labels_steps(ax):
    plots.plot_path(separa.SubsetSelector(3, search="forward").fit(X, y), ax)
    assert get_y_labels(ax) == ["+ x6", "+ x9", "+ x12"]
    with pytest.raises(ValueError, match="no search path"):
        plots.plot_path(separa.FisherSelector(2).fit(X, y), ax)


def test_plot_separability_shows_each_pair_once(ax):
    plots.plot_separability([[0, 1, 2], [1, 0, 3], [2, 3, 0]], list("abc"), ax)
    rows, columns = ([t.get_text() for t in axis.get_ticklabels()] for axis in (ax.yaxis, ax.xaxis))
    cells = {
        columns[t.get_position()[0]] + rows[t.get_position()[1]]: t.get_text() for t in ax.texts
    }
    assert cells == {"ab": "1", "ac": "2", "bc": "3"}


@pytest.mark.parametrize(
    "sweep", [{"n_neighbors": [9, 1, 3]}, {"weights": ["uniform", "distance"]}]
)
def test_plot_sweep_draws_curve_and_horizontal_line(ax, sweep):
    models = {"knn": KNeighborsClassifier(), "bayes": GaussianNB()}
    result = separa.compare(models, X, y, sweep=sweep)
    curve, horizontal_line = plots.plot_sweep(result, ax).lines
    [(name, values)] = sweep.items()
    values = sorted(values) if name == "n_neighbors" else values
    assert curve.get_ydata().tolist() == [result[f"knn, {name}={v}"].accuracy for v in values]
    assert horizontal_line.get_ydata()[0] == result["bayes"].accuracy


def test_plot_rejection_renders_with_all_samples_rejected(ax):
    result = separa.evaluate(
        ColumnClassifier(), np.c_[np.full(20, 7), range(20)], np.arange(20) % 2
    )
    assert result.rejected == 1
    assert "Rejection rate" in render_texts(plots.plot_rejection(result, ax))


def make_plot_functions(names):
    labels, frame = names[y], pd.DataFrame(X[:, :3], columns=names)
    result = separa.evaluate(KNeighborsClassifier(), X, labels)
    selector = separa.SubsetSelector(3, search="forward").fit(frame, y)
    comparison = separa.compare(dict.fromkeys(names, GaussianNB()), X, y, sweep={"priors": [None]})
    return [
        lambda ax: plots.plot_confusion(result, ax),
        lambda ax: plots.plot_scatter(X, labels, ax),
        lambda ax: plots.plot_separability(1 - np.eye(3), names, ax),
        lambda ax: plots.plot_ranking(selector, ax),
        lambda ax: plots.plot_path(selector, ax),
        lambda ax: plots.plot_comparison(comparison, ax),
        lambda ax: plots.plot_sweep(comparison, ax),
        lambda ax: plots.plot_missed(result, X.reshape(-1, 13, 1), ax),
    ]


def test_labels_with_special_characters_render_literally():
    for plot in make_plot_functions(SPECIAL_CHARACTER_NAMES):
        text = " ".join(render_texts(plot(Figure().subplots())))
        assert all(name in text for name in [r"$\frac$ or $5", "_hidden", r"two\nlines"])


def test_chinese_labels_use_fallback_font():
    if not any("CJK" in font.name for font in font_manager.fontManager.ttflist):
        pytest.skip("Matplotlib has no CJK font")
    for plot in make_plot_functions(np.array(["卫星", "飞船", "空间站"])):
        assert "飞船" in " ".join(render_texts(plot(Figure().subplots())))
