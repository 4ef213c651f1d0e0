"""Columns that leak the class are dropped, whatever their name; true predictors are kept."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from separa import Recognizer, TableEncoder, evaluate, read_dataset
from separa.preprocessing.identifiers import find_identifiers, inspect_columns

ROW_COUNT = 120
TREE = make_pipeline(TableEncoder(), DecisionTreeClassifier(random_state=0))
WORDS = ["oak", "ash", "elm", "fir", "yew", "pine", "teak", "lime", "beech", "birch"]
WORDS += ["alder", "box"]


def make_table(rng, column, *, shuffle, y=None):
    y = np.repeat(["gesund", "krank"], ROW_COUNT // 2) if y is None else y
    frame = pd.DataFrame(rng.normal(size=(len(y), 4)), columns=list("abcd")).assign(spalte=column)
    order = rng.permutation(len(y)) if shuffle else np.arange(len(y))
    return frame.iloc[order].reset_index(drop=True), np.asarray(y)[order]


def draw_times(rng, start, mean_step):
    return start + rng.exponential(mean_step, ROW_COUNT).cumsum()


def draw_run_numbers(rng):
    """Draw the numbers of twelve images with unequal object counts, six in each class."""
    per_class = [np.sort(np.r_[np.arange(6).repeat(3), rng.integers(0, 6, 42)]) for _ in range(2)]
    return np.r_[per_class[0] + 1, per_class[1] + 7]


def draw_serials(rng):
    return 4_200_000 + np.sort(rng.choice(90_000, ROW_COUNT, replace=False))


ROW_INDICES = np.arange(ROW_COUNT)
CLASSES = np.repeat([0, 1], ROW_COUNT // 2)
LEAKS = {
    "epoch seconds": lambda rng: draw_times(rng, 1.6e9, 4000).round(),
    "epoch milliseconds": lambda rng: draw_times(rng, 1.75e12, 4e6).round(),
    "spreadsheet days": lambda rng: draw_times(rng, 44_200, 0.3).round(4),
    "integer spreadsheet days": lambda rng: draw_times(rng, 46_100, 0.3).round(),
    "Julian days": lambda rng: draw_times(rng, 2_460_100, 0.3),
    "digits of a date and time": lambda rng: 202403011200 + 10_000 * (ROW_INDICES // 5),
    "datetime": lambda rng: pd.to_datetime(draw_times(rng, 1.6e9, 4000).round(), unit="s"),
    "scattered serial numbers": draw_serials,
    "wells": lambda rng: [f"B{number:02}" for number in draw_run_numbers(rng)],
    "class code": lambda rng: 7 - 5 * CLASSES,
    "fractional class code": lambda rng: CLASSES + 0.5,
    "class code with missing values": lambda rng: np.where(ROW_INDICES % 9, CLASSES, np.nan),
    "class in another language": lambda rng: np.array(["健康", "患病"])[CLASSES],
    "class in any case": lambda rng: np.where(CLASSES, "nein", np.resize(["ja", "Ja"], ROW_COUNT)),
    "epoch with a zero": lambda rng: np.r_[0, draw_times(rng, 1.6e9, 4000).round()[1:]],
    "class as a check mark": lambda rng: np.array(["", "x"])[CLASSES],
    "class as a boolean": lambda rng: CLASSES == 1,
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", LEAKS)
def test_leaking_column_is_dropped(kind, shuffle):
    for rng in map(np.random.default_rng, range(5)):
        frame, y = make_table(rng, LEAKS[kind](rng), shuffle=shuffle)
        assert list(find_identifiers(frame, y=y)) == ["spalte"]


def test_elapsed_time_and_image_numbers_are_dropped_in_file_order(rng):
    for column in (draw_times(rng, 0, 30), draw_run_numbers(rng)):
        frame, y = make_table(rng, column, shuffle=False)
        assert list(find_identifiers(frame, y=y)) == ["spalte"]


def test_shuffled_image_numbers_are_dropped_only_with_name_or_level_effects(rng):
    frame, y = make_table(rng, draw_run_numbers(rng), shuffle=True)
    assert evaluate(TREE, frame, y).accuracy_without < 0.7
    renamed = frame.rename(columns={"spalte": "ImageNumber"})
    assert list(find_identifiers(renamed, y=y)) == ["ImageNumber"]
    frame[list("abcd")] += rng.normal(size=(13, 4))[frame["spalte"]]
    assert list(find_identifiers(frame, y=y)) == ["spalte"]


def test_one_hot_target_is_dropped_but_one_indicator_is_kept(rng):
    y = rng.integers(0, 4, ROW_COUNT)
    frame = make_table(rng, 0.0, shuffle=False)[0].join(pd.get_dummies(y, prefix="ist"))
    assert list(find_identifiers(frame, y=y)) == ["ist_0", "ist_1", "ist_2", "ist_3"]
    assert not find_identifiers(frame.iloc[:, :6], y=y)


def draw_threshold(values, threshold):
    return values, values > threshold


def draw_category(rng, names, row_count):
    codes = rng.integers(0, len(names), row_count)
    return np.array(names)[codes], codes % 2


PREDICTORS = {
    "age": lambda rng: draw_threshold(rng.integers(18, 90, 300), 50),
    "age in a small table": lambda rng: draw_threshold(rng.integers(30, 70, 80), 50),
    "sorted age": lambda rng: draw_threshold(np.sort(rng.integers(18, 90, 600)), 50),
    "children's age": lambda rng: draw_threshold(rng.integers(0, 18, 200), 11),
    "sorted concentration": lambda rng: draw_threshold(np.sort(rng.normal(9, 2, 200)), 9),
    "sorted skewed level": lambda rng: draw_threshold(np.sort(rng.exponential(90, 200)), 60),
    "income": lambda rng: draw_threshold(rng.integers(20_000, 90_000, 200), 45_000),
    "pressure": lambda rng: draw_threshold(rng.normal(101_325, 400, 300).round(), 101_325),
    "frequency": lambda rng: draw_threshold(rng.normal(1e7, 40, 200), 1e7),
    "sorted blood pressure": lambda rng: draw_threshold(np.sort(rng.integers(110, 150, 300)), 129),
    "many words": lambda rng: draw_category(rng, [a + b for a in WORDS for b in "xy"], 500),
    "stage": lambda rng: draw_threshold(rng.integers(1, 5, 100), 2),
    "four words": lambda rng: draw_category(rng, WORDS[:4], 60),
    "twelve words": lambda rng: draw_category(rng, WORDS, 120),
    "ten alloy codes": lambda rng: draw_category(rng, [f"A{n}" for n in range(10)], 400),
    "ten numeric codes": lambda rng: draw_category(rng, range(10), 400),
}


@pytest.mark.parametrize("kind", PREDICTORS)
def test_true_predictor_keeps_its_accuracy(kind):
    for rng in map(np.random.default_rng, range(5)):
        column, y = PREDICTORS[kind](rng)
        frame, y = make_table(rng, column, shuffle=False, y=y)
        result = evaluate(TREE, frame, y)
        assert result.accuracy > 0.9
        assert "groups" not in result.protocol


def test_rating_correlated_with_other_columns_is_kept(rng):
    rating = rng.integers(1, 11, 400)
    frame = pd.DataFrame(rating[:, None] + 0.5 * rng.normal(size=(400, 4))).assign(rating=rating)
    assert not find_identifiers(frame, y=rating > 5)


def test_skewed_ratings_that_nearly_determine_class_are_kept(rng):
    y = rng.uniform(size=700) < 0.35
    severity = np.where(y, rng.uniform(3, 10, 700), rng.exponential(0.3, 700))
    ratings = (1 + severity[:, None] * rng.lognormal(0, 0.3, (700, 9))).astype(int).clip(1, 10)
    assert not inspect_columns(pd.DataFrame(ratings), y=y)


def test_recoding_is_kept_on_request_or_as_the_only_feature(rng, tmp_path):
    frame, y = make_table(rng, CLASSES, shuffle=True)
    assert evaluate(TREE, frame, y).accuracy < 0.7
    assert evaluate(TREE, frame[["spalte"]], y).accuracy == 1
    frame.assign(label=y).to_csv(path := tmp_path / "table.csv", index=False)
    assert "spalte" not in read_dataset(path).X
    data = read_dataset(path, keep="spalte")
    assert evaluate(TREE, data.X, data.y).accuracy == 1


@pytest.mark.parametrize("kind", ["class code", "wells", "spreadsheet days"])
def test_fit_and_evaluate_drop_the_same_column(kind, rng):
    frame, y = make_table(rng, LEAKS[kind](rng), shuffle=True)
    assert 4 not in Recognizer().fit(frame, y).columns_
    assert "Column 'spalte' was excluded" in evaluate(TREE, frame, y).notes[0]


def test_target_column_is_dropped_from_an_arrow_table_with_unnamed_labels(rng):
    pyarrow = pytest.importorskip("pyarrow")
    frame, y = make_table(rng, np.repeat(["gesund", "krank"], ROW_COUNT // 2), shuffle=True)
    assert evaluate(TREE, pyarrow.Table.from_pandas(frame), frame["spalte"].values).accuracy < 0.7
    assert 4 not in Recognizer().fit(pyarrow.Table.from_pandas(frame), y).columns_


@pytest.mark.parametrize("as_array", [False, True])
def test_accuracy_is_also_reported_without_a_separating_column(as_array, rng):
    values, y = draw_threshold(rng.normal(size=ROW_COUNT), 0)
    frame, y = make_table(rng, values, shuffle=False, y=y)
    result = evaluate(GaussianNB(), frame.to_numpy() if as_array else frame, y)
    expected = evaluate(GaussianNB(), frame.drop(columns="spalte"), y)
    assert result.accuracy > 0.9
    assert result.to_dict()["separating_columns"] == [4 if as_array else "spalte"]
    assert result.accuracy_without == expected.accuracy
    assert result.accuracy_without_interval == expected.accuracy_interval
    assert f"Without it the accuracy is {expected.accuracy:.1%}" in result.notes[0]
    assert (expected.separating_columns, expected.accuracy_without) == ([], None)


def test_separating_column_is_masked_for_model_that_selects_by_index(rng):
    X = rng.normal(size=(ROW_COUNT, 3))
    first = make_column_transformer((StandardScaler(), [0, 2]))
    result = evaluate(make_pipeline(first, DecisionTreeClassifier(random_state=0)), X, X[:, 2] > 0)
    assert result.accuracy_without < 0.7 < 0.95 < result.accuracy
