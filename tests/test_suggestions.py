"""The version attribute, and suggestions for unknown names."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest
from sklearn.datasets import load_iris

import separa

X, Y = load_iris(return_X_y=True)


def test_version_is_read_on_demand():
    script = """
import sys
before = set(sys.modules)
import separa
print(*set(sys.modules) - before, separa.__version__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["separa", version("separa")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("KMeans", "CMeans"),
        ("QDA", 'GaussianClassifier(boundary="quadratic")'),
        ("SFFS", 'SubsetSelector(search="floating")'),
        ("KNeighborsClassifier", "KNNClassifier"),
        ("KernelDensity", "ParzenDensity"),
        ("Recogniser", "Recognizer"),
        ("pca", "PCA"),
        ("Parzen", "ParzenClassifier or ParzenDensity"),
    ],
)
def test_unknown_name_gets_a_suggestion(name, expected):
    message = re.escape(f"Did you mean {expected}?")
    assert not hasattr(separa, name)
    with pytest.raises(AttributeError, match=message):
        getattr(separa, name)
    with pytest.raises(ImportError, match=message):
        exec(f"from separa import {name}", {})


def test_unrelated_name_gets_no_suggestion():
    with pytest.raises(AttributeError, match=r"no attribute 'Zebra'\.$"):
        _ = separa.Zebra


@pytest.mark.parametrize(
    ("model", "message_end"),
    [
        (separa.SubsetSelector(search="SFFS"), "got 'SFFS'. Did you mean floating?"),
        (separa.SubsetSelector(criterion="batacharya"), "Did you mean bhattacharyya?"),
        (separa.KNNClassifier(metric="cosine"), "Did you mean angle?"),
        (separa.KNNClassifier(metric="sffs"), "got 'sffs'."),
    ],
)
def test_unknown_option_value_gets_only_a_valid_suggestion(model, message_end):
    with pytest.raises(ValueError, match=re.escape(message_end) + "$"):
        model.fit(X, Y)
