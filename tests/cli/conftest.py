import io
import json
from dataclasses import dataclass

import pandas as pd
import pytest
from sklearn.datasets import load_wine

from separa.cli.app import run


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    def parse_json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    def parse_csv(self):
        """Parse standard output as CSV, with every field as a string."""
        assert self.exit_code == 0, self.stderr
        return pd.read_csv(io.StringIO(self.stdout), dtype=str, keep_default_na=False)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        exit_code = run([str(argument) for argument in arguments])
        return CommandResult(exit_code, *capsys.readouterr())

    return run_command


@pytest.fixture
def wine(tmp_path):
    """Write wine.csv, whose labels are in the column "grower", and return it as a frame."""
    bunch = load_wine(as_frame=True)
    frame = bunch.data.assign(grower=bunch.target.map(dict(enumerate("abc"))))
    frame.to_csv(tmp_path / "wine.csv", index=False)
    return frame
