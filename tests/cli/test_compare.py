import pytest


def get_accuracies(result):
    return {row["name"]: row["accuracy"] for row in result.parse_json()["results"]}


def test_compare_runs_all_default_methods(run_cli, wine):
    accuracies = get_accuracies(run_cli("compare", "wine.csv", "--holdout", 0.3, "--json"))
    assert {"auto", "knn", "sulpp+knn", "rbf"} <= set(accuracies)
    assert len(accuracies) == 8
    assert min(accuracies.values()) > 0.85


def test_compare_accuracy_matches_evaluate(run_cli, wine):
    methods = "-m", "fisher+lda+knn,gaussian", "-m", "SVC"
    result = run_cli("compare", "wine.csv", *methods, "-k", 3, "--set", "C=1e-4", "--json")
    evaluation = run_cli(
        "evaluate", "wine.csv", "--select", "fisher", "--project", "lda", "-k", 3, "--json"
    )
    assert get_accuracies(result)["fisher+lda+knn"] == evaluation.parse_json()["accuracy"]
    assert result.parse_json()["results"][-1]["name"] == "SVC"
    assert result.parse_json()["results"][-1]["clearly_worse"]
    assert "neighbors is not set for gaussian" in result.stderr


def test_sweep_results_failures_and_report(run_cli, wine, tmp_path):
    options = "-m", "pca+knn,gaussian", "--sweep", "components=1..5..2,99", "--report", "page.html"
    result = run_cli("compare", "wine.csv", *options, "--json")
    accuracies = get_accuracies(result)
    assert set(accuracies) == {"gaussian", *(f"pca+knn, components={n}" for n in (1, 3, 5))}
    assert accuracies["pca+knn, components=1"] < accuracies["pca+knn, components=5"]
    assert list(result.parse_json()["failures"]) == ["pca+knn, components=99"]
    assert "<h3>Parameter sweep</h3>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_sweep_without_methods_uses_defaults_with_the_parameter(run_cli, wine):
    stdout = run_cli("compare", "wine.csv", "--sweep", "boundary=linear,quadratic").stdout
    assert [line.split("  ")[0].rpartition("=")[0] for line in stdout.splitlines()[2:5]] == [
        "gaussian, boundary",
        "gaussian, boundary",
        "",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-m lda+magic", "no method 'magic'"),
        ("-m lda+pca+knn", "two project steps"),
        ("-m VotingClassifier", "from Python"),
        ("-m SelfTrainingClassifier", "from Python"),
        ("-m SVC --reject 0.5", "separa's classifiers"),
        ("-m gaussian -k 3", "does not apply"),
        ("-m knn --sweep k", "k=1,3,5"),
        ("-m knn --sweep k=1..999999999999", "up to 1,000 values"),
        ("-m knn --sweep depth=1,2", "no parameter 'depth'"),
        ("-m fisher+knn --sweep max-features=many", "must be an integer"),
        ("-m sulpp+knn --sweep n_neighbors=1,2", "is ambiguous"),
    ],
)
def test_invalid_options_are_reported(run_cli, wine, options, message):
    result = run_cli("compare", "wine.csv", *options.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
