import html
import json
import os
import re
import shutil
import subprocess
import warnings
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import separa
from separa.images.pixels import Pixels
from separa.report import overview
from separa.report.pages import comparison_report, evaluation_report, selection_report

KNN = KNeighborsClassifier(3)
NAMES = ["<b>&amp;</b>", "卫星 $x^$", "{{ 7 * 7 }}", "</svg><i>", "قمر", "a long name " * 20]
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")

# Measures each iframe's horizontal overflow, and lists the text that its SVG clips.
LAYOUT_SCRIPT = """<script>
onload = () => document.body.textContent = JSON.stringify(
[...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, root = page.documentElement;
  const clipped = [...page.querySelectorAll("svg text")].filter(text => {
    const rect = text.getBoundingClientRect(), box = text.ownerSVGElement.getBoundingClientRect();
    return Math.max(box.left - rect.left, rect.right - box.right, box.top - rect.top,
                    rect.bottom - box.bottom) > 3;
  });
  return {
    overflow: root.scrollWidth - root.clientWidth,
    clipped: clipped.map(text => text.textContent),
    minWidth: Math.min(...[...page.querySelectorAll("svg")].map(svg => svg.clientWidth)),
  };
}));
</script>"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.uris, self.texts = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "\n".join(text for texts in self.texts.values() for text in texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.uris += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.lasttag, []).append(data)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("pages"), np.random.default_rng(0)
    for c in (2, 40):
        labels = np.arange(240) % c
        X = pd.DataFrame(rng.normal(size=(c, 6))[labels] + rng.normal(size=(240, 6)), columns=NAMES)
        y = np.array([f"{NAMES[label % 6]}{label}" for label in labels])
        result = separa.evaluate(KNN, X, y)
        (directory / f"{c}.txt").write_text(result.summary()[0], encoding="utf-8")
        with warnings.catch_warnings(action="error"):
            evaluation_report(directory / f"{c}.html", result, X, y, title=NAMES[3], notes=NAMES)
    return directory


def test_evaluation_report_has_summary_then_all_cards(pages):
    page = Page(pages / "2.html")
    assert page.texts["p"][0] == (pages / "2.txt").read_text(encoding="utf-8")
    assert page.texts["h3"] == [
        "LDA scores",
        "Scree plot",
        "Feature ranking",
        "Selection path",
        "Class separability",
        "Confusion matrix",
        "Error-reject curve",
        "Per-class metrics",
        "Misclassified samples",
    ]


def test_report_labels_variance_ratios_and_confidence_intervals(pages):
    binary, multiclass = (Page(pages / f"{c}.html").text for c in (2, 40))
    assert "LD1 (100.0% of between-class variance)" in binary
    assert re.search(r"Residual PC1 \([\d.]+% of variance\)", binary)
    assert re.search(r"LD2 \([\d.]+% of between-class variance\)", multiclass)
    assert re.search(r"95% CI [\d.]+% to [\d.]+%", binary)


def test_report_escapes_names_and_has_no_external_resources(pages):
    page = Page(pages / "40.html")
    assert not page.tags & {"b", "i", "script", "link"}
    assert page.texts["li"] == NAMES
    assert set(NAMES[:5]) <= set(page.texts["text"])
    assert all(uri.startswith(("#", "data:image/png")) for uri in page.uris)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_report_layout_fits_desktop_and_phone_widths(pages):
    sources = [html.escape((pages / f"{c}.html").read_text(encoding="utf-8")) for c in (2, 40)]
    frames = [
        f'<iframe width={w} srcdoc="{page}"></iframe>' for page in sources for w in (1280, 360)
    ]
    container = pages / "container.html"
    container.write_text(f"<meta charset=utf-8>{LAYOUT_SCRIPT}{''.join(frames)}", encoding="utf-8")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *flags.split(), *as_root, f"--user-data-dir={pages / 'profile'}"]
    dom = subprocess.run(
        [*command, container.as_uri()], capture_output=True, check=True, timeout=240
    )
    body = re.search("<body>(.*)</body>", dom.stdout.decode(), re.S)[1]
    layouts = json.loads(html.unescape(body))
    assert [(layout["overflow"], layout["clipped"]) for layout in layouts] == [(0, [])] * 4
    assert min(layout["minWidth"] for layout in layouts) > 290


@pytest.fixture
def plot_arguments(monkeypatch):
    """Record the arguments of the overview's plots by title, without rendering them."""
    arguments = {}

    def record_arguments(title, caption, draw, *size):
        arguments[title] = draw.args

    monkeypatch.setattr(overview, "build_plot_card", record_arguments)
    return arguments


@pytest.mark.parametrize("n_duplicates", [1, 3])
def test_overview_does_not_separate_wide_noise(rng, plot_arguments, n_duplicates):
    X = rng.normal(size=(80, 500)).repeat(n_duplicates, axis=0)
    y = (np.arange(80) % 2).repeat(n_duplicates)
    overview.build_structure_cards(overview.build_overview_data(X, y, None, None))
    points, labels = plot_arguments["LDA scores"]
    assert abs(np.corrcoef(points[:, 0], labels)[0, 1]) < 0.45
    assert plot_arguments["Class separability"][0].max() < 1


def test_overview_separability_equals_mahalanobis_distance(rng, plot_arguments):
    y = np.arange(9000) % 3
    X = rng.normal(size=(9000, 4))
    X[:, 0] += np.array([0, 2, 7])[y]
    data = overview.build_overview_data(X * [1, 1e3, 1e-3, 5], y, None, None)
    overview.build_structure_cards(data)
    np.testing.assert_allclose(plot_arguments["Class separability"][0][0], [0, 2, 7], atol=0.25)
    assert len(plot_arguments["LDA scores"][0]) == pytest.approx(4000, abs=10)


@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[0.0], [1], [5], [6]], list("aabb")),
        ([[0.0, 1], [1, 3]], list("ab")),
        ([[0.0, 1, 7], [1, 3, 7], [4, 4, 7]], list("abc")),
        (np.c_[np.arange(60) % 2, np.ones(60), np.arange(60) % 2], np.arange(60) % 2),
        (np.ones((6, 2)), list("ababab")),
        (sparse.csr_array(np.eye(12)), np.arange(12) % 3),
        (pd.DataFrame({"kind": list("uvuvuvwu"), "size": [1, 2, None, 4, 1, 7, 2, 2]}), [0, 1] * 4),
    ],
)
def test_overview_finite_on_degenerate_data(plot_arguments, X, y):
    data = overview.build_overview_data(X, y, None, None)
    overview.build_structure_cards(data)
    overview.build_ranking_cards(data)
    assert ("Feature ranking" in plot_arguments) == bool(data.X.size)
    for title in plot_arguments.keys() & {"LDA scores", "Class separability"}:
        assert np.isfinite(plot_arguments[title][0]).all()


def test_pixel_scores_locate_informative_pixel(rng, plot_arguments):
    y, images = np.arange(40) % 2, rng.random((40, 5, 7))
    images[:, 0] = 0
    images[:, 3, 5] += 2 * y
    overview.build_ranking_cards(overview.build_overview_data(images, y, None, None))
    [scores] = plot_arguments["Pixel scores"]
    assert np.argwhere(scores > 1).tolist() == [[3, 5]]


def test_comparison_report_shows_misclassified_images(rng, tmp_path):
    y = np.arange(24) % 2
    images = [rng.random((9 + i % 3, 9)) + y[i] * np.arange(9) for i in range(24)]
    y[5] = 0
    model = make_pipeline(Pixels(), KNeighborsClassifier())
    result = separa.compare({"knn": model}, images, y, sweep={"n_neighbors": [3, 5]})
    row_names = [f"n{i}" for i in range(24)]
    comparison_report(tmp_path / "page.html", result, images, y, row_names=row_names)
    page = Page(tmp_path / "page.html")
    assert page.texts["h3"][:3] == ["Ranking", "Paired differences", "Parameter sweep"]
    assert page.texts["bdi"][-3:] == ["n5", "true: 0", "predicted: 1"]
    assert "img" in page.tags


def test_selection_report_shows_status_and_frequencies(tmp_path):
    X, y = load_wine(return_X_y=True, as_frame=True)
    X["copy"] = -X["flavanoids"]
    selector = separa.SubsetSelector(search="forward").fit(X, y)
    selection_report(tmp_path / "page.html", selector, X, y, stability=np.full(14, 0.37))
    page = Page(tmp_path / "page.html")
    assert {"Selection path", "Validation curve", "LDA scores"} <= set(page.texts["h3"])
    assert "redundant with flavanoids (1.00)" in page.text
    assert page.text.count("37%") == 14


def test_evaluation_report_has_results_for_non_numeric_input(tmp_path):
    texts, y = [f"note{i} kind{i % 2}" for i in range(20)], np.arange(20) % 2
    result = separa.evaluate(make_pipeline(CountVectorizer(), KNN), texts, y)
    evaluation_report(tmp_path / "page.html", result, texts, y)
    assert Page(tmp_path / "page.html").texts["h3"][:2] == ["No data plots", "Confusion matrix"]
    assert "kind1" in overview.build_overview_data(texts, y, None, CountVectorizer()).feature_names
