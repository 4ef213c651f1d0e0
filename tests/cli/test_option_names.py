"""Typer derives option names from Python names, so a rename must not change the command line."""

import inspect
import re

import numpy as np
import pandas as pd
import pytest
import typer

import separa
from separa.cli.app import COMMANDS
from separa.cli.errors import PARAMETER_OPTIONS, format_option
from separa.cli.options import flatten_option_groups

EXPECTED_NAMES = {
    "demo": "--samples",
    "fit": """
        data -o/--output --scheduler --json -t/--target --labels --allow-unused-labels --group
        --ignore --keep --categorical --id --sheet --encoding --separator --decimal --header
        --transpose/--no-transpose --missing --features --scale --set --no-check-range --seed
        --device --priors --costs --reject --reject-label --select --max-features --project
        --components --classifier -k/--neighbors --metric --edit
    """,
    "predict": """
        model data -o/--output --probabilities/--proba --no-check-range --device --scheduler --id
        --sheet --encoding --separator --decimal --header --transpose/--no-transpose --missing
        --priors --costs --reject --reject-label
    """,
    "evaluate": """
        data --report --json -t/--target --labels --allow-unused-labels --group --ignore --keep
        --categorical --id --sheet --encoding --separator --decimal --header
        --transpose/--no-transpose --missing --features --scale --set --no-check-range --seed
        --device --priors --costs --reject --reject-label --select --max-features --project
        --components --classifier -k/--neighbors --metric --edit --folds --holdout --test
        --test-labels --repeats
    """,
    "compare": """
        data -m/--method --sweep --scoring --report --json -t/--target --labels
        --allow-unused-labels --group --ignore --keep --categorical --id --sheet --encoding
        --separator --decimal --header --transpose/--no-transpose --missing --features --scale
        --set --no-check-range --seed --device --priors --costs --reject --reject-label --select
        --max-features --project --components --classifier -k/--neighbors --metric --edit --folds
        --holdout --test --test-labels --repeats
    """,
    "select": """
        path -o/--output --stability --resamples --accuracy/--no-accuracy --all --report --json
        -t/--target --labels --allow-unused-labels --group --ignore --keep --categorical --id
        --sheet --encoding --separator --decimal --header --transpose/--no-transpose --missing
        --features --scale --set --no-check-range --seed --method/--select -n/--n-features
        --max-features --criterion --include --exclude
    """,
    "project": """
        data --method/--project -n/--components -o/--output --at/--query --save --scheduler
        -t/--target --labels --allow-unused-labels --group --ignore --keep --categorical --id
        --sheet --encoding --separator --decimal --header --transpose/--no-transpose --missing
        --features --scale --set --no-check-range --seed --device
    """,
    "density": """
        data --method --bandwidth --window -k/--neighbors -o/--output --at/--query --save
        --scheduler -t/--target --labels --allow-unused-labels --group --ignore --keep
        --categorical --id --sheet --encoding --separator --decimal --header
        --transpose/--no-transpose --missing --features --scale --set --no-check-range --seed
        --device
    """,
    "info": "model --json",
}
# Options that set no library parameter, or one whose name has other meanings.
UNMAPPED_OPTIONS = """
    --samples --output --json --scheduler --set --report --test-labels --method --stability
    --accuracy --all --at --save
"""


def list_parameters(command_name):
    app = typer.Typer(add_completion=False)
    app.command()(flatten_option_groups(COMMANDS[command_name]))
    return typer.main.get_command(app).params


def test_command_names():
    assert list(COMMANDS) == list(EXPECTED_NAMES)


@pytest.mark.parametrize("command_name", EXPECTED_NAMES)
def test_option_and_argument_names(command_name):
    """Arguments are listed by their Python names."""
    parameters = list_parameters(command_name)
    names = ["/".join([*parameter.opts, *parameter.secondary_opts]) for parameter in parameters]
    assert sorted(names) == sorted(EXPECTED_NAMES[command_name].split())


def test_select_finds_the_set_option_by_its_parameter_name():
    assert [p.opts for p in list_parameters("select") if p.name == "settings"] == [["--set"]]


def test_parameter_options_cover_all_options():
    flags = [set(p.opts) for name in COMMANDS for p in list_parameters(name) if p.opts[0][0] == "-"]
    listed = {*PARAMETER_OPTIONS.values(), *UNMAPPED_OPTIONS.split()}
    assert [aliases for aliases in flags if aliases.isdisjoint(listed)] == []
    assert listed <= set().union(*flags)


def test_parameter_options_cover_read_dataset():
    names = set(inspect.signature(separa.read_dataset).parameters)
    assert names - PARAMETER_OPTIONS.keys() == {"path", "require_labels"}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("LayeredSelector", ..., "separa select -o"),
        ("allow_unused_labels", True, "--allow-unused-labels"),
        ("check_range", False, "--no-check-range"),
        ("check_range", ..., "--no-check-range"),
        ("cv", 3, "--folds 3"),
        ("decimal", ",", "--decimal ,"),
        ("groups", False, "--group none"),
        ("header", 0, "--header 0"),
        ("keep", ["a", "b c"], "--keep a --keep 'b c'"),
        ("max_minutes", ..., "--set max_minutes"),
        ("n_components", None, "--set n_components=None"),
        ("n_features", 3, "--n-features 3"),
        ("reject_threshold", 0.9, "--reject 0.9"),
        ("scoring", "balanced_accuracy", "--scoring balanced"),
        ("search", "branch_and_bound", "--select branch-and-bound"),
        ("search", "nearest_group", "--set search=nearest_group"),
        ("separator", ";", "--separator ';'"),
        ("transpose", False, "--no-transpose"),
        ("widths", [1, 2], "--set 'widths=[1, 2]'"),
    ],
)
def test_format_option_spells_parameter_and_value(name, value, expected):
    assert format_option(name, value) == expected


@pytest.mark.parametrize(
    ("command_name", "expected"),
    [("density", "--window gaussian"), ("fit", "--set window=gaussian")],
)
def test_format_option_uses_set_if_the_command_lacks_the_option(command_name, expected):
    flags = re.split(r"[/\s]", EXPECTED_NAMES[command_name])
    assert format_option("window", "gaussian", flags) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--select exhaustive --set n_features=20", "Use --select floating"),
        ("--select exhaustive --set n_features=20", "first with separa select -o"),
        ("--select exhaustive --set n_features=20", "increase --set max_minutes"),
        ("--edit voronoi --set graph=voronoi --metric manhattan", "got --metric manhattan"),
        ("--edit voronoi --set graph=voronoi --metric manhattan", "--set graph=gabriel"),
        ("--classifier rbf --set training=gradient --set window=exponential", "--set window=gaus"),
        ("--classifier rbf --set training=gradient --set loss=hinge", "--set loss=hinge needs"),
        ("--classifier rbf --set training=given", "--set training=given needs"),
        ("--project lda --components 3", "--components 3 is too many"),
    ],
)
def test_library_errors_name_options(options, expected, run_cli):
    X = np.random.default_rng(0).normal(size=(120, 50))
    pd.DataFrame(X).add_prefix("x").assign(label=["a", "b"] * 60).to_csv("data.csv", index=False)
    result = run_cli("fit", "data.csv", "-t", "label", "-o", "model", *options.split())
    assert result.exit_code == 1
    assert expected in result.stderr


def test_compare_explains_an_ambiguous_parameter(run_cli, wine):
    result = run_cli(
        "compare", "wine.csv", "-m", "knn", "-m", "sulpp+knn", "--set", "n_neighbors=3"
    )
    assert "n_neighbors is not set for sulpp+knn. n_neighbors is ambiguous" in result.stderr
