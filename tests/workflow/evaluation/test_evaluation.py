import json

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn import metrics
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from oracles.evaluation import ColumnClassifier, SpyClassifier, compute_reject_and_error_rates
from separa import FisherSelector, GaussianClassifier, HuMoments, TableEncoder, evaluate

IRIS, SPECIES = load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[SPECIES]
ONE_NN = KNeighborsClassifier(1)


@pytest.mark.parametrize("model", [GaussianNB(), GaussianClassifier(), SVC(), RidgeClassifier()])
def test_metrics_match_scikit_learn(model):
    X, y, cv = IRIS[20:, :2], NAMES[20:], StratifiedKFold(4, shuffle=True, random_state=1)
    result, predictions = evaluate(model, X, y, cv=cv), cross_val_predict(model, X, y, cv=cv)
    assert result.accuracy == pytest.approx(metrics.accuracy_score(y, predictions))
    assert result.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(y, predictions)
    )
    assert result.baseline == pytest.approx(50 / 130)
    assert result.confusion.tolist() == metrics.confusion_matrix(y, predictions).tolist()
    np.testing.assert_allclose(
        result.per_class[["precision", "recall", "f1", "rows"]].T,
        metrics.precision_recall_fscore_support(y, predictions),
    )
    missed = result.missed
    assert sorted(missed["row"]) == np.flatnonzero(predictions != y).tolist()
    assert missed["predicted"].tolist() == predictions[missed["row"]].tolist()
    assert missed["confidence"].is_monotonic_decreasing
    assert not hasattr(model, "classes_")


@pytest.mark.parametrize("model", [GaussianNB(), KNeighborsClassifier(), SVC()])
def test_rejection_curve_matches_oracle(model):
    result = evaluate(model, IRIS[:, :2], SPECIES)
    predictions, curve = result.predictions, result.rejection_curve
    is_correct = (predictions["true"] == predictions["predicted"]).tolist()
    assert 2 < len(curve) <= 101
    for threshold, rejected, error in curve.to_numpy():
        expected = compute_reject_and_error_rates(predictions["confidence"], is_correct, threshold)
        assert (rejected, error) == pytest.approx(expected)
    assert curve["error"].iloc[0] == pytest.approx(1 - result.accuracy)
    assert curve["error"].iloc[-1] < curve["error"].iloc[0]


def test_rejection_curve_has_one_point_without_confidence():
    result = evaluate(
        ColumnClassifier(), np.c_[[0, 0, 1, 1, 1, 1], range(6)], [0, 0, 0, 1, 1, 1], cv=3
    )
    assert result.to_dict()["rejection_curve"] == [
        {"threshold": None, "rejected": 0, "error": pytest.approx(1 / 6)}
    ]


@pytest.mark.parametrize(("y", "label"), [(SPECIES, "?"), (NAMES, -1), (SPECIES, -1), (NAMES, "?")])
def test_rejected_rows_count_as_errors(y, label):
    model = GaussianClassifier(reject_label=label, reject_threshold=0.9)
    result = evaluate(model, IRIS[:, :2], y)
    is_uncertain = evaluate(GaussianClassifier(), IRIS[:, :2], y).predictions["confidence"] < 0.9
    assert result.rejected == pytest.approx(is_uncertain.mean())
    assert result.confusion.sum() == 150 - is_uncertain.sum()
    assert result.accuracy == pytest.approx(np.trace(result.confusion) / 150)
    assert result.missed["predicted"].isna().sum() == is_uncertain.sum()
    assert result.rejection_curve["rejected"].iloc[0] == pytest.approx(is_uncertain.mean())
    json.dumps(result.to_dict(), allow_nan=False)


def test_selection_does_not_leak_into_the_estimate():
    accuracies, y = [], np.arange(40) % 2
    for seed in range(10):
        noise = np.random.default_rng(seed).normal(size=(40, 1000))
        model = make_pipeline(FisherSelector(15), GaussianNB())
        accuracies.append(evaluate(model, noise, y).accuracy)
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.08)
    assert evaluate(GaussianNB(), FisherSelector(15).fit_transform(noise, y), y).accuracy > 0.85


@pytest.mark.parametrize("options", [{}, {"holdout": 0.3}, {"repeats": 2}])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_array, np.ndarray.tolist])
def test_duplicate_rows_do_not_leak(rng, options, convert):
    X, y = rng.normal(size=(100, 3)).repeat(3, axis=0), (np.arange(100) % 2).repeat(3)
    result = evaluate(ONE_NN, convert(X), y, **options)
    assert result.accuracy < 0.7
    assert result.accuracy_interval[0] < 0.5 < result.accuracy_interval[1]
    assert "200 of 300 rows are duplicates" in result.notes[0]


def test_low_cardinality_duplicates_are_split_with_note(rng):
    X = rng.integers(0, 2, (200, 2))
    result = evaluate(DecisionTreeClassifier(), X, X[:, 0] ^ X[:, 1])
    assert result.accuracy == 1
    assert "split like any others" in result.notes[0]
    assert result.n_overlapping == 200


def test_duplicates_across_custom_split_are_counted(rng):
    X, y = rng.normal(size=(40, 3)), np.arange(40) % 2
    result = evaluate(ONE_NN, X[:30], y[:30], test=(X[23:], y[23:]))
    assert result.n_overlapping == 7
    expected = ONE_NN.__sklearn_clone__().fit(X[:30], y[:30]).score(X[30:], y[30:])
    assert "7 of 17 test rows" in result.notes[0]
    assert "17 rows (7 also in the training set)" in result.summary()[0]
    assert f"{expected:.1%} on the rest" in result.notes[0]
    assert evaluate(ONE_NN, np.r_[X, X], np.r_[y, y], cv=KFold(2)).n_overlapping == 80


@pytest.mark.parametrize("options", [{}, {"holdout": 0.3, "repeats": 3}, {"cv": GroupKFold(3)}])
def test_groups_are_not_split_and_reach_inner_steps(rng, options):
    groups, log = np.array(list("abcdefghijkl"))[rng.integers(0, 12, 90)], []
    model = make_pipeline("passthrough", make_pipeline(SpyClassifier(log)))
    evaluate(model, np.arange(90)[:, None], np.arange(90) % 3, groups=groups, **options)
    assert len(log) >= 3
    for train, test, given in log:
        assert sorted(train + test) == list(range(90))
        assert not set(groups[train]) & set(groups[test])
        assert given.tolist() == groups[train].tolist()


@pytest.mark.parametrize("routing", [False, True])
def test_groups_reach_the_splitter_of_a_parameter_search(routing):
    groups, log = np.arange(60) // 5, []
    search = GridSearchCV(SpyClassifier(log), {}, cv=GroupKFold(2))
    with sklearn.config_context(enable_metadata_routing=routing):
        if routing:
            search.set_params(estimator=GaussianNB())
        result = evaluate(search, np.arange(60)[:, None], np.arange(60) % 2, groups=groups, cv=2)
    assert result.n_rows == 60
    assert len(log) == (0 if routing else 6)
    assert not any(set(groups[train]) & set(groups[test]) for train, test, _ in log)


def test_row_common_to_all_groups_neither_leaks_nor_merges_groups():
    X, groups, log = np.arange(60.0)[:, None], np.arange(60) // 6, []
    X[::6] = -1
    evaluate(SpyClassifier(log), X, np.arange(60) % 2, groups=groups)
    assert [len(test) for _, test, _ in log] == [12] * 5
    assert not any(set(train) & set(test) for train, test, _ in log)


def test_duplicated_group_stays_in_one_fold():
    X, log = np.arange(120.0)[:, None] % 114, []
    evaluate(SpyClassifier(log), X, np.arange(120) % 2, groups=np.arange(120) // 6)
    assert all(len(train + test) == 120 and not set(train) & set(test) for train, test, _ in log)


def test_groups_shared_with_test_set_are_reported():
    test = IRIS[1::2], SPECIES[1::2], np.arange(75) + 73
    result = evaluate(ONE_NN, IRIS[::2], SPECIES[::2], groups=np.arange(75), test=test)
    assert "share 2 groups (73, 74)" in result.notes[0]


def test_intervals_count_groups_and_ignore_repeats():
    groups = np.arange(200) // 20
    y = np.arange(200) % 2
    X = np.c_[np.where(groups < 2, 1 - y, y), range(200)]
    rows, grouped = (
        evaluate(ColumnClassifier(), X, y),
        evaluate(ColumnClassifier(), X, y, groups=groups),
    )
    assert np.ptp(grouped.accuracy_interval) > 3 * np.ptp(rows.accuracy_interval)
    repeated = evaluate(ColumnClassifier(), X, y, repeats=4)
    assert repeated.accuracy_interval == pytest.approx(rows.accuracy_interval)
    assert repeated.confusion.sum() == 800
    assert repeated.per_class["rows"].tolist() == [100, 100]
    assert repeated.missed["times"].tolist() == [4] * 40
    on_test = evaluate(ColumnClassifier(), X + 0.5, y, test=(X, y))
    assert np.ptp(rows.accuracy_interval) > 1.35 * np.ptp(on_test.accuracy_interval)


def test_cross_validated_intervals_cover_chance_on_noise(rng):
    results = [
        evaluate(GaussianClassifier(), rng.normal(size=(60, 8)), rng.integers(0, 2, 60))
        for _ in range(100)
    ]
    assert sum(r.accuracy_interval[0] < 0.5 < r.accuracy_interval[1] for r in results) >= 93
    assert sum("is significantly better." in str(r) for r in results) <= 3


def test_evaluate_accepts_rare_and_singleton_classes():
    y = NAMES.astype(object)
    y[0], y[60:62] = "singleton", "pair"
    result = evaluate(ONE_NN, IRIS, y)
    assert result.per_class.loc["singleton", ["rows", "recall"]].tolist() == [1, 0]
    assert result.notes[-1].endswith("count as errors: 'singleton'.")
    assert evaluate(ONE_NN, IRIS, y, holdout=0.25).notes[-1].count("'singleton'") == 1
    assert evaluate(SVC(), IRIS[:51], SPECIES[:51]).accuracy == pytest.approx(50 / 51)
    assert "4-fold" in evaluate(ONE_NN, [[0], [1], [10], [11]], list("aabb")).protocol


def test_test_set_accepts_new_classes_and_reordered_columns():
    frame = pd.DataFrame(IRIS, columns=list("abcd"))
    test = frame[1::2][list("dcba")], NAMES[1::2]
    result = evaluate(ONE_NN, frame[:100:2], NAMES[:100:2], test=test)
    assert result.per_class["recall"].tolist() == [1, 1, 0]
    assert "'virginica'" in result.notes[-1]


@pytest.mark.parametrize(
    "first",
    [StandardScaler(), make_column_transformer((StandardScaler(), [1]), remainder="passthrough")],
)
def test_row_number_is_not_a_feature(rng, first):
    frame = pd.DataFrame({"id": range(100), "noise": rng.normal(size=100)}, index=range(7, 107))
    y = pd.Series(np.arange(100) // 50, index=frame.index)
    result = evaluate(make_pipeline(first, GaussianNB()), frame, y)
    assert result.accuracy < 0.7
    assert "'id' was excluded" in result.notes[0]
    assert frame["id"].tolist() == list(range(100))
    assert evaluate(make_pipeline(TableEncoder(keep=["id"]), GaussianNB()), frame, y).accuracy > 0.9


def test_nonconsecutive_serial_number_and_label_column_are_not_features(rng):
    frame = pd.DataFrame({"x": rng.normal(size=100), "tag": rng.integers(3, 40, 100).cumsum()})
    frame["kind"] = np.arange(100) // 50
    result = evaluate(GaussianNB(), frame, frame["kind"])
    assert result.accuracy < 0.7
    assert [note.split()[1] for note in result.notes] == ["'tag'", "'kind'"]


def test_patient_id_groups_rows_by_default(rng):
    patients = rng.permutation(200) // 5
    frame = pd.DataFrame(rng.normal(size=(40, 4))[patients] + 0.01 * rng.normal(size=(200, 4)))
    frame, y = frame.add_prefix("x"), patients % 2
    assert evaluate(ONE_NN, frame, y, groups=False).accuracy > 0.95
    frame = frame.assign(sample_id=range(200), patient_id=[f"p{i}" for i in patients])
    frame.loc[patients == 7, "patient_id"] = None
    result = evaluate(ONE_NN, frame, y)
    assert result.accuracy < 0.7
    assert "40 groups" in result.protocol  # the rows without an id are near-duplicates
    assert "same 'patient_id'" in result.notes[2]
    assert evaluate(ONE_NN, frame, y, cv=GroupKFold(2)).accuracy < 0.7
    assert "that cv may split" in evaluate(ONE_NN, frame, y, cv=KFold(2)).notes[2]
    on_test = evaluate(ONE_NN, frame[:150], y[:150], test=(frame[150:], y[150:]))
    assert "sets share" in on_test.notes[2]
    # If the patient is the class, each must occur in both training and test rows.
    assert evaluate(ONE_NN, frame, patients).accuracy == 1


def test_evaluate_accepts_images_of_different_sizes(rng):
    y = np.arange(30) % 2
    images = [np.pad(np.ones((8 + i, (8 + i) * (1 + 2 * y[i]))), 3) for i in range(30)]
    images[2] = images[0]
    for first in (HuMoments(), make_pipeline(HuMoments())):
        result = evaluate(make_pipeline(first, ONE_NN), images, y)
        assert result.accuracy == 1
        assert "1 of 30 rows are duplicates" in result.notes[0]
        assert "on 30 images" in result.summary()[0]


def test_precomputed_kernel_is_indexed_on_both_axes():
    precomputed = evaluate(SVC(kernel="precomputed"), IRIS @ IRIS.T, SPECIES)
    assert precomputed.accuracy == evaluate(SVC(kernel="linear"), IRIS, SPECIES).accuracy


def test_dask_input_is_rejected():
    array = pytest.importorskip("dask.array")
    with pytest.raises(ValueError, match="does not support Dask"):
        evaluate(ONE_NN, array.from_array(IRIS), SPECIES)


def test_splits_are_determined_by_seed():
    def get_test_rows(**options):
        return (
            evaluate(GaussianNB(), IRIS, SPECIES, holdout=0.2, **options)
            .predictions["row"]
            .tolist()
        )

    assert get_test_rows() == get_test_rows() != get_test_rows(random_state=1)
    assert np.bincount(SPECIES[get_test_rows()]).tolist() == [10, 10, 10]


def test_rows_tested_unequally_often_count_once_each():
    y = np.arange(40) % 2
    X = np.c_[y ^ (np.arange(40) < 10), range(40)]
    result = evaluate(ColumnClassifier(), X, y, cv=ShuffleSplit(6, test_size=0.3, random_state=0))
    assert result.accuracy == pytest.approx(np.mean(result.predictions["row"].unique() >= 10))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"estimator": IRIS}, "Expected a classifier"),
        ({"estimator": SVC}, r"SVC\(\)"),
        ({"estimator": LinearRegression()}, "regressor"),
        ({"estimator": KMeans()}, "clusterer"),
        ({"X": "iris.csv"}, "read_dataset"),
        ({"X": np.ones((150, 2))}, "nothing to split"),
        ({"y": SPECIES[1:]}, "inconsistent"),
        ({"y": np.zeros(150)}, "two classes"),
        ({"y": [np.nan, *NAMES[1:]]}, "without a label"),
        ({"cv": 1}, "at least 2"),
        ({"cv": 3, "holdout": 0.2}, "only one"),
        ({"holdout": 20}, "between 0 and 1"),
        ({"level": 95}, "between 0 and 1"),
        ({"cv": KFold(), "repeats": 2}, "repeats=2 requires"),
        ({"cv": [(range(100), range(90, 150))]}, "none in both"),
        ({"cv": KFold(), "groups": np.arange(150) % 7}, "both sides"),
        ({"groups": [1, 2]}, "one for each of 150"),
        ({"groups": [None, *range(149)]}, "no group"),
        ({"groups": np.zeros(150)}, "nothing to split"),
        ({"test": IRIS}, "X_test, y_test"),
        ({"test": (IRIS[:, :2], SPECIES)}, "4 columns"),
        ({"test": (IRIS, NAMES)}, "the same way"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"estimator": ONE_NN, "X": IRIS, "y": SPECIES} | overrides)
