"""Additions of model file format 2, and the behavior of format 1 files without them."""

import numpy as np
import pandas as pd
import pytest
from saved_models import DIRECTORIES, make_data

import separa


@pytest.mark.parametrize("classes", [["a", "b", "c"], [5, 7, 9]])
def test_labeled_costs_and_priors_survive_saving(classes, rng, tmp_path):
    X, y = rng.normal(size=(90, 2)), np.repeat(classes, 30)
    costs = pd.DataFrame([[0, 9, 9], [1, 0, 1], [2, 1, 0]], classes[::-1], classes[::-1])
    costs = costs[[*classes[1:], classes[0]]]
    model = separa.GaussianClassifier(costs=costs, priors=pd.Series([1, 2, 3], classes[::-1]))
    separa.save(model.fit(X, y), tmp_path / "model")
    loaded = separa.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    pd.testing.assert_frame_equal(loaded.costs, costs)


def test_format_1_encoder_keeps_its_behavior_after_saving(tmp_path):
    separa.save(separa.load(DIRECTORIES[1] / "TableEncoder.separa"), tmp_path / "model")
    encoder = separa.load(tmp_path / "model")
    X = make_data("TableEncoder")[0].assign(a=-999, c=1e4, d=["none", "55%"] * 12)
    encoded = encoder.transform(X)
    assert encoded[:2, [0, 2, 3]].tolist() == [[-999, 1e4, encoder.medians_[3]], [-999, 1e4, 0.55]]
    with pytest.raises(ValueError, match=r"'d'.*fit the model again"):
        encoder.transform(X.assign(d="<LOD"))


def test_format_2_encoder_checks_ranges():
    encoder = separa.load(DIRECTORIES[2] / "TableEncoder.separa")
    with pytest.raises(ValueError, match="'c' is mostly far outside"):
        encoder.transform(make_data("TableEncoder")[0].assign(c=1e4))


@pytest.mark.parametrize(
    "state", [{"tokens_": None}, {"decimal_marks_": np.array(list("xxxxx"))}], ids=str
)
def test_inconsistent_encoder_state_is_rejected(state, tmp_path):
    encoder = separa.TableEncoder().fit(make_data("TableEncoder")[0])
    vars(encoder).update(state)
    separa.save(encoder, tmp_path / "model")
    with pytest.raises(ValueError, match="incomplete or invalid"):
        separa.load(tmp_path / "model")
