import json
from pathlib import PurePosixPath

import numpy as np

from separa.cli.terminal import show_json


def test_json_is_indented_and_strict(capsys):
    special = [np.nan, np.float32(np.inf), np.int8(3), PurePosixPath("a\nb")]
    show_json({"table": np.eye(2), "special": special, 7: {"inner": (True, None)}})
    expected = {
        "table": [[1.0, 0.0], [0.0, 1.0]],
        "special": [None, None, 3, "a\nb"],
        "7": {"inner": [True, None]},
    }
    assert capsys.readouterr().out == json.dumps(expected, indent=2) + "\n"


def test_json_long_list_has_one_line_per_item(capsys):
    show_json({"missed": [{"row": row, "confidence": np.nan} for row in np.arange(2000)]})
    text = capsys.readouterr().out
    assert json.loads(text) == {"missed": [{"row": row, "confidence": None} for row in range(2000)]}
    assert len(text.splitlines()) == 2004
