from pathlib import Path

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import separa

QUERY_DISTANCES = np.array([[0.5, 0.5, 1.5], [4.5, 3.5, 2.5]])


@pytest.mark.parametrize("method", ["sulpp", "lda", "lpp", "pca"])
def test_project_matches_library(method, run_cli, wine):
    options = ("-t", "grower", "--method", method, "-n", 2, "--save", "model")
    table = run_cli("project", "wine.csv", *options).parse_csv()
    pipeline = make_pipeline(StandardScaler(), getattr(separa, method.upper())(2))
    expected = pipeline.fit_transform(wine.iloc[:, :-1], wine.grower)
    assert table.grower.tolist() == wine.grower.tolist()
    np.testing.assert_allclose(table.iloc[:, 1:].astype(float), expected, atol=1e-9)
    assert run_cli("predict", "model", "wine.csv").parse_csv().equals(table.iloc[:, 1:])


def test_project_defaults_to_pca_without_labels(run_cli, wine):
    wine.drop(columns="grower").to_csv("unlabeled.csv", index=False)
    assert list(run_cli("project", "unlabeled.csv", "-n", 2).parse_csv()) == ["pca0", "pca1"]
    assert "--target" in run_cli("project", "unlabeled.csv", "--method", "lda").stderr


def test_project_at_uses_training_components(run_cli, wine):
    wine[:5].to_csv("new.csv", index=False)
    full = run_cli("project", "wine.csv", "-t", "grower").parse_csv()
    subset = run_cli("project", "wine.csv", "-t", "grower", "--at", "new.csv").parse_csv()
    np.testing.assert_allclose(subset.iloc[:, 1:].astype(float), full.iloc[:5, 1:].astype(float))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--bandwidth 2 --window hypercube", [2 / 3 / 2, 0]),
        ("-k 2", [2 / (3 * 1), 2 / (3 * 7)]),
        ("--bandwidth 1", np.exp(-(QUERY_DISTANCES**2) / 2).mean(1) / 2.50662827),
    ],
)
def test_density_is_in_input_units(options, expected, run_cli):
    Path("data.csv").write_text("length\n0.5\n2.5\n1.5\n")
    Path("at.csv").write_text("length\n1.0\n5.0\n")
    table = (
        run_cli("density", "data.csv", "--at", "at.csv", *options.split()).parse_csv().astype(float)
    )
    np.testing.assert_allclose(table.density, expected, rtol=1e-7)
    np.testing.assert_allclose(np.exp(table.log_density), expected, rtol=1e-7)


def test_density_saves_per_feature_bandwidths(run_cli, wine):
    wine[["ash", "proline"]].to_csv("two.csv", index=False)
    table = run_cli("density", "two.csv", "--bandwidth", "0.1,50", "--save", "model").parse_csv()
    assert separa.load("model")[-1].bandwidth_.tolist() == [0.1, 50]
    assert run_cli("predict", "model", "two.csv").parse_csv().equals(table)
