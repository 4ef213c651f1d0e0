import re
from pathlib import Path

import pytest

from separa._engine.distances.metrics import DISTANCE_METRICS
from separa._engine.kernel_density.kernels import DENSITY_KERNELS
from separa.cli.app import COMMAND_EXAMPLES, COMMANDS
from separa.cli.demo import write_demo_data

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "command.md"


@pytest.mark.parametrize("command", COMMANDS)
def test_manual_lists_every_option(command, run_cli):
    options = re.findall(
        r"^  (?:-\w, )?(--[\w-]+)", run_cli(command, "--help").stdout, re.MULTILINE
    )
    assert "--help" in options
    assert set(options) <= set(re.findall(r"--[\w-]+", MANUAL_PATH.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("command", "names"), [("fit", DISTANCE_METRICS), ("density", DENSITY_KERNELS)]
)
def test_help_lists_every_metric_and_kernel(command, names, run_cli):
    assert set(names) <= set(re.findall(r"\w+", run_cli(command, "--help").stdout))


def test_help_groups_options_in_sections(run_cli):
    titles = re.findall(r"^(\w.*):$", run_cli("fit", "--help").stdout, re.MULTILINE)
    assert {"Arguments", "Options", "Input", "Model", "Examples"} <= set(titles)


def test_help_examples_run_on_demo_data(run_cli, tmp_path):
    write_demo_data(tmp_path)
    for command, lines in COMMAND_EXAMPLES.items():
        for line in lines:
            result = run_cli(command, *line.split())
            assert result.exit_code == 0, (command, line, result.stderr)


def test_demo_prints_accuracies_and_writes_usable_samples(run_cli):
    lines = run_cli("demo", "--samples", "samples").stdout.splitlines()
    assert lines[1].split()[-5:] == ["raw", "PCA", "LDA", "LPP", "SULPP"]
    accuracies = [float(word[:-1]) for line in lines for word in line.split() if word.endswith("%")]
    assert len(accuracies) == 25
    assert min(accuracies) > 85
    assert (
        run_cli("fit", "samples/wine.csv", "-t", "cultivar", "-o", "model", "-k", 1).exit_code == 0
    )
    assert "not empty" in run_cli("demo", "--samples", "samples").stderr
