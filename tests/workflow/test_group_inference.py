"""Rows that belong together stay in one fold, by their ids, their paths or their values."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine, make_blobs
from sklearn.neighbors import KNeighborsClassifier

from separa import Recognizer, evaluate, read_dataset
from separa._engine.near_duplicates import find_near_duplicates
from separa.preprocessing.groups import find_path_groups
from separa.workflow.group_inference import infer_groups

ONE_NN = KNeighborsClassifier(1)
SURNAMES = [
    first + last
    for first in ("Berg", "Stein", "Grün", "Wald")
    for last in ("er", "mann", "feld", "au", "hof")
]


def assert_same_partition(actual, expected):
    assert pd.factorize(np.asarray(actual))[0].tolist() == pd.factorize(expected)[0].tolist()


def draw_subjects(rng, subject_count, replicate_count, noise, feature_count=6):
    """Return noise features with a subject effect, the classes and the subjects."""
    subjects = np.arange(subject_count).repeat(replicate_count)
    X = rng.normal(size=(subject_count, feature_count))[subjects]
    return X + noise * rng.normal(size=X.shape), 2 * subjects // subject_count, subjects


ID_FORMATS = {
    "random numbers": lambda subject, replicate: 100 + subject * 617 % 900,
    "consecutive numbers": lambda subject, replicate: subject + 1,
    "numbers by class": lambda subject, replicate: 101 + subject + 90 * (subject >= 10),
    "codes": lambda subject, replicate: f"K{subject}",
    "surnames": lambda subject, replicate: SURNAMES[subject],
    "one letter": lambda subject, replicate: f"{1000 + subject * 617 % 9000}{'A' * (subject == 3)}",
    "numbered replicates": lambda subject, replicate: f"{300 + subject}_{replicate}",
    "lettered replicates": lambda subject, replicate: f"{300 + subject}{'abcde'[replicate]}",
    "named replicates": lambda subject, replicate: f"鼠{subject}-rep{replicate}",
    "replicates of surnames": lambda subject, replicate: f"{SURNAMES[subject]} {replicate}",
    "a year in front": lambda subject, replicate: f"2024-{subject:03}-{replicate}",
    "file name with a date": lambda subject, replicate: f"2024-03-05_P{subject}_r{replicate}.txt",
    "running number in front": lambda subject, replicate: f"{subject * 5 + replicate}_P{subject}_r",
    "surname and side": lambda subject, replicate: (
        f"{SURNAMES[subject]}_{'LR'[replicate % 2]}_{replicate}"
    ),
    "decimal replicates": lambda subject, replicate: (
        100 + subject * 617 % 900 + (replicate + 1) / 10
    ),
    "replicate digits": lambda subject, replicate: (
        (100 + subject * 617 % 900) * 100 + replicate + 1
    ),
    "replicate in front": lambda subject, replicate: f"rep{replicate}_M{subject}",
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("id_format", ID_FORMATS)
def test_identifier_groups_its_rows_under_any_name(id_format, shuffle, rng, tmp_path):
    # So much noise that only the ids show the subjects.
    X, y, subjects = draw_subjects(rng, 20, 5, noise=1)
    ids = [ID_FORMATS[id_format](subject, row % 5) for row, subject in enumerate(subjects.tolist())]
    frame = pd.DataFrame({"Tier": ids}).join(pd.DataFrame(X).add_prefix("x"))
    order = rng.permutation(len(y)) if shuffle else np.arange(len(y))
    frame, y, subjects = frame.iloc[order], y[order], subjects[order]
    assert_same_partition(infer_groups(frame, y, None).groups, subjects)
    result = evaluate(ONE_NN, frame, y)
    assert "over 20 groups" in result.protocol
    assert "Column 'Tier' was excluded" in result.notes[0]

    frame.assign(label=y).to_csv(path := tmp_path / "table.csv", index=False)
    data = read_dataset(path)
    assert "Tier" not in data.X
    assert_same_partition(data.groups, subjects)
    assert "groups=False" in data.notes[-1]
    for groups in (None, data.groups):
        assert evaluate(ONE_NN, data.X, data.y, groups=groups).accuracy == result.accuracy


def test_three_subjects_per_class_are_grouped(rng):
    X, y, subjects = draw_subjects(rng, 6, 40, noise=0.7)
    frame = pd.DataFrame(X).assign(souris=[f"S{subject}" for subject in subjects])
    assert_same_partition(infer_groups(frame, y, None).groups, subjects)


def test_subjects_renumbered_in_each_class_are_grouped(rng):
    X, y, subjects = draw_subjects(rng, 20, 5, noise=1)
    for ids in (subjects % 10 + 1, [f"M{s % 10}_{row % 5}" for row, s in enumerate(subjects)]):
        assert_same_partition(
            infer_groups(pd.DataFrame(X).assign(n=ids), y, None).groups, subjects % 10
        )


@pytest.mark.parametrize(("name", "subject_count"), [("Maus", 30), ("Maus", 10), ("mouse_id", 10)])
def test_codes_reused_in_each_class_are_grouped_but_few_batches_are_not(name, subject_count, rng):
    X, y, subjects = draw_subjects(rng, subject_count, 8, noise=0.8, feature_count=12)
    numbers = subjects % (subject_count // 2)
    frame = pd.DataFrame(X).assign(**{name: [f"M{number}" for number in numbers]})
    assert_same_partition(infer_groups(frame, y, None).groups, numbers)
    frame.iloc[:, :12] = (
        0.6 * rng.normal(size=(15, 12))[numbers] + rng.normal(size=X.shape) + y[:, None]
    )
    assert infer_groups(frame, y, None) is None


def test_subjects_that_change_class_are_grouped(rng):
    X, y, subjects = draw_subjects(rng, 30, 6, noise=1)
    y = y ^ ((subjects % 8 == 0) & (np.arange(180) % 6 < 3))
    frame = pd.DataFrame(X).assign(Maus=[f"M{subject}" for subject in subjects])
    assert_same_partition(infer_groups(frame, y, None).groups, subjects)


def test_ids_in_the_index_or_in_merged_cells_group_their_rows(rng):
    X, y, subjects = draw_subjects(rng, 20, 5, noise=1)
    ids = pd.Series([f"K{subject}" for subject in subjects], name="Maus")
    for frame in (pd.DataFrame(X, ids), pd.DataFrame(X).assign(Maus=ids.mask(ids.duplicated()))):
        assert_same_partition(infer_groups(frame, y, None).groups, subjects)


def test_near_duplicates_are_found_beside_a_counter_and_noisy_columns(rng):
    X, y, subjects = draw_subjects(rng, 60, 3, noise=0.02, feature_count=8)
    X = np.c_[X, np.arange(180) % 3, rng.normal(size=(180, 2))]
    assert_same_partition(find_near_duplicates(X, y), subjects)


def test_long_row_counter_is_not_read_as_subjects_with_replicates(rng):
    frame = pd.DataFrame({"n": np.arange(9000), "x": rng.normal(size=9000)})
    assert infer_groups(frame, np.arange(9000) // 4500, None) is None


def test_object_columns_are_accepted(rng):
    frame = pd.DataFrame(
        {"x": rng.normal(size=60), "wet": [True, False, None] * 20, "no value": None}
    )
    assert infer_groups(frame.astype({"wet": object}), np.arange(60) % 2, None) is None


def test_age_of_replicated_subjects_groups_them_and_stays_a_feature(rng):
    X, _, subjects = draw_subjects(rng, 30, 6, noise=0.8)
    age = rng.choice(np.arange(20, 90), 30, replace=False)[subjects]
    result = evaluate(ONE_NN, pd.DataFrame(np.c_[X, age]), age > 55)
    assert "over 30 groups" in result.protocol
    assert result.accuracy > 0.85


def test_patient_is_preferred_to_a_replicate_number(rng):
    X, y, subjects = draw_subjects(rng, 20, 9, noise=1)
    frame = pd.DataFrame(X).assign(replicate_id=np.arange(180) % 9, patient_id=subjects)
    assert_same_partition(infer_groups(frame, y, None).groups, subjects)


@pytest.mark.parametrize(
    ("subject_count", "replicate_count", "noise", "feature_count"),
    [
        (60, 3, 0.002, 3),
        (16, 9, 0.05, 6),
        (40, 3, 0.4, 30),
        (30, 2, 1, 800),
        (14, 25, 0.1, 10),
        (900, 2, 0.02, 12),
        (2500, 3, 0.02, 40),
        (2500, 3, 0.3, 40),
    ],
)
def test_near_duplicate_clusters_match_replicates(
    subject_count, replicate_count, noise, feature_count, rng
):
    X, y, subjects = draw_subjects(rng, subject_count, replicate_count, noise, feature_count)
    order = rng.permutation(len(y))
    X = X * 10.0 ** rng.integers(-4, 4, feature_count) + 1e3
    clusters = pd.Series(find_near_duplicates(X[order], y[order]))
    assert clusters.groupby(subjects[order]).nunique().max() == 1
    assert clusters.nunique() >= 0.9 * subject_count


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_near_duplicates_do_not_leak_unless_grouping_is_off(convert, rng):
    X, y, _ = draw_subjects(rng, 80, 3, noise=0.02)
    result = evaluate(ONE_NN, convert(X), y)
    assert result.accuracy < 0.68
    assert "Near-duplicate samples stay in one fold (80 groups)" in result.notes[0]
    ungrouped = evaluate(ONE_NN, convert(X), y, groups=False)
    assert ungrouped.accuracy > 0.9
    assert (ungrouped.notes, ungrouped.protocol) == ([], "stratified 5-fold cross-validation")


def test_near_duplicates_of_some_rows_are_found_among_missing_values_and_categories(rng):
    subjects = np.r_[np.arange(200), np.arange(60)]
    frame = pd.DataFrame(rng.normal(size=(200, 8))[subjects] + 0.01 * rng.normal(size=(260, 8)))
    frame = frame.assign(site=np.array(list("xyz"))[subjects % 3], empty=np.nan)
    assert_same_partition(infer_groups(frame, subjects % 2, None).groups, subjects)


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer, load_digits])
def test_ordinary_table_has_no_near_duplicates(load):
    assert find_near_duplicates(*load(return_X_y=True)) is None


@pytest.mark.parametrize("feature_count", [2, 3, 10, 200])
def test_noise_has_no_near_duplicates(feature_count, rng):
    for row_count in (30, 150, 1000):
        X = rng.normal(size=(row_count, feature_count))
        assert find_near_duplicates(X, np.arange(row_count) % 2) is None


def test_small_tight_classes_are_not_groups():
    X, y = make_blobs(200, 10, centers=40, cluster_std=0.05, random_state=0)
    assert evaluate(ONE_NN, X, y).accuracy == 1


def test_recognizer_searches_with_the_inferred_groups(rng):
    X, y, subjects = draw_subjects(rng, 60, 3, noise=0.02)
    X_new = rng.normal(size=(200, 6))
    inferred = Recognizer().fit(X, y)
    given = Recognizer().fit(X, y, groups=subjects)
    np.testing.assert_allclose(inferred.predict_proba(X_new), given.predict_proba(X_new))
    assert "Near-duplicate samples stay in one fold" in inferred.summary_
    ungrouped = Recognizer().fit(X, y, groups=False)
    confidences = [model.predict_proba(X_new).max(axis=1).mean() for model in (inferred, ungrouped)]
    assert confidences[0] < confidences[1] - 0.1


def test_reader_groups_follow_a_subset_but_not_a_renumbered_frame(rng, tmp_path):
    X, y, subjects = draw_subjects(rng, 20, 5, noise=1.5)
    frame = pd.DataFrame(X).add_prefix("x").assign(patient_id=subjects, label=y)
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    data, rows = read_dataset(path), rng.permutation(100)[:80]
    assert_same_partition(infer_groups(data.X.iloc[rows], y[rows], None).groups, subjects[rows])
    scaled = (data.X.iloc[:, 1:] - 3) / 7
    assert_same_partition(infer_groups(scaled, y, None).groups, subjects)
    with pytest.warns(UserWarning, match="Pass groups in the current row order"):
        assert infer_groups(data.X.iloc[rows].reset_index(drop=True), y[rows], None) is None
    data.X.to_parquet(tmp_path / "features.parquet")
    for off in ("none", False):
        ungrouped = read_dataset(path, group=off)
        assert "groups" not in evaluate(ONE_NN, ungrouped.X, ungrouped.y).protocol


PATH_FORMATS = {
    "subdirectory": "set/{label}/patient{subject}/{replicate}.png",
    "subdirectory numbered in each class": "{label}/p{local}/scans/img_{replicate}.png",
    "subdirectory under a site": "{label}/site{site}/p{subject}/{replicate}.png",
    "subjects under magnifications": "{label}/{replicate}0x/p{subject}/1.png",
    "files under magnifications": "{label}/{replicate}0x/p{subject}.png",
    "directory of augmentations": "{label}/set{suffix}/img{subject}{suffix}.png",
    "augmentation": "{label}/img{subject}{suffix}.png",
    "stem without directories": "{label}_{subject:03}_{replicate}.jpg",
    "stem and a running number": "{label}/P{subject}_IMG_{row}.jpg",
}


@pytest.mark.parametrize("path_format", PATH_FORMATS)
def test_paths_group_their_images(path_format):
    subjects = np.arange(24).repeat(3)
    paths = [
        PATH_FORMATS[path_format].format(
            label=["cat", "red_fox"][subject // 12],
            subject=subject,
            local=subject % 12,
            site=subject % 2,
            replicate=row % 3,
            suffix=["", "_aug1", "_flip"][row % 3],
            row=row,
        )
        for row, subject in enumerate(subjects)
    ]
    assert_same_partition(find_path_groups(paths, subjects // 12).groups, subjects)


@pytest.mark.parametrize(
    "path_format",
    [
        "{label}/{local}.png",
        "{label}/{label}_{local:03}.png",
        "{label}/IMG_{row}.png",
        "{label}/images/{row}.png",
        "{split}/{label}/{row}.png",
        "obj{index}__{local}.png",
        "{label}/exp{exposure}_num_{row}.jpg",
    ],
)
def test_ordinary_paths_show_no_groups(path_format):
    y = np.arange(120) // 40
    paths = [
        path_format.format(
            label="abc"[index],
            index=index,
            row=row,
            local=row % 40,
            split=["train", "val"][row % 2],
            exposure=row % 6,
        )
        for row, index in enumerate(y)
    ]
    assert find_path_groups(paths, y) is None


def test_class_name_that_ends_in_a_number_is_not_a_stem():
    names = ["apple", "bat", "bell", "device0", "device1"]
    paths = [f"{name}-{number}.png" for name in names for number in range(20)]
    assert find_path_groups(paths, np.arange(100) // 20) is None


def test_flipped_and_brightened_copies_of_an_image_stay_in_one_fold(rng):
    originals = rng.uniform(size=(30, 8, 8)).repeat(3, axis=1).repeat(3, axis=2)
    variants = [originals, originals[:, :, ::-1], 0.2 + 0.7 * np.rot90(originals, axes=(1, 2))]
    images = np.concatenate(variants) + 0.02 * rng.normal(size=(90, 24, 24))
    subjects = np.tile(np.arange(30), 3)
    assert_same_partition(infer_groups(images, subjects % 2, None).groups, subjects)
