"""Labels in a second file, for tables and images."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from separa import read_dataset
from separa.io.readers.dataset import read_batches, read_test_set
from separa.io.readers.labels_file import AMBIGUOUS_ID, UNMATCHED_ID, match_ids

IDS = [f"P{number}" for number in range(24)]
CLASSES = ["krank", "gesund", "gesund"] * 8


@pytest.fixture
def measurements(rng):
    return pd.DataFrame({"Probe": IDS, "a": rng.normal(size=24), "b": rng.integers(1, 25, 24)})


@pytest.fixture
def labels():
    return pd.DataFrame({"样本": IDS, "Befund": CLASSES}).sample(frac=1, random_state=0)


@pytest.fixture
def read_joined(write_data):
    def read_files(data, labels, **options):
        return read_dataset(write_data(data), labels=write_data(labels, "labels.csv"), **options)

    return read_files


@pytest.fixture
def write_images(tmp_path):
    def write_files(paths):
        for path in paths:
            (file := tmp_path / "images" / path).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4)).save(file)
        return tmp_path / "images"

    return write_files


@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame,
        lambda frame: frame.iloc[:, ::-1],
        lambda frame: frame.to_csv(index=False, header=False),
        lambda frame: frame.reset_index(drop=True).to_csv(sep="\t"),
        lambda frame: "\ufeffStudie 7;\n\n" + frame.to_csv(index=False, sep=";") + ";\nEnde;\n",
        lambda frame: frame.assign(样本=frame["样本"].str.lower() + " "),
        lambda frame: frame.assign(样本="C:\\runs\\" + frame["样本"] + ".fastq.gz"),
        lambda frame: pd.concat([frame, frame[:3]]),
        lambda frame: frame.to_parquet(index=False),
    ],
)
def test_join_is_independent_of_the_labels_file_format(save, measurements, labels, read_joined):
    data = read_joined(measurements, save(labels))
    assert data.y.tolist() == CLASSES
    assert data.X.columns.tolist() == ["a", "b"]
    assert data.ids["Probe"].tolist() == IDS


def test_labels_are_read_from_another_sheet(measurements, labels, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as writer:
        measurements.to_excel(writer, sheet_name="data", index=False)
        labels.to_excel(writer, sheet_name="labels", index=False)
    assert read_dataset(path, "Befund", labels=path).y.tolist() == CLASSES


def test_numeric_ids_outrank_saved_indexes_and_features(measurements, labels, read_joined):
    numbers = {name: 1 + 7 * index % 24 for index, name in enumerate(IDS)}
    measurements["Probe"] = measurements["Probe"].map(numbers).map("{:03}".format)
    labels["样本"] = labels["样本"].map(numbers)
    data = read_joined(measurements.to_csv(), labels.reset_index(drop=True).to_csv())
    assert data.y.tolist() == CLASSES


def test_mistyped_id_raises_despite_saved_indexes(measurements, labels, read_joined):
    labels = labels.replace("P5", "Q5").reset_index(drop=True)
    with pytest.raises(ValueError, match=r"lacks 1 id of the data: 'P5'\. It has 'Q5'"):
        read_joined(measurements.to_csv(), labels.to_csv())


def test_tied_join_keys_require_id(measurements, labels, read_joined):
    measurements["partner"] = IDS[::-1]
    with pytest.raises(ValueError, match="Set id to"):
        read_joined(measurements, labels)
    assert read_joined(measurements, labels, id="partner").y.tolist() == CLASSES[::-1]


def test_unmatched_and_conflicting_ids_are_named(measurements, labels, read_joined):
    with pytest.raises(ValueError, match=r"data lacks 1 id .*'P0'.*allow_unused_labels=True"):
        read_joined(measurements[1:], labels)
    assert read_joined(measurements[1:], labels, allow_unused_labels=True).y.tolist() == CLASSES[1:]
    with pytest.raises(ValueError, match=r"conflicting values for 'P0'.* rows \d+, 26"):
        read_joined(measurements, labels.to_csv(index=False) + "P0,gesund\n")
    with pytest.raises(ValueError, match="Row 5 has no id in column 'Probe'"):
        read_joined(measurements.replace("P3", ""), labels)
    with pytest.raises(ValueError, match=r"No column of .* such as 'P0'"):
        read_joined(measurements, labels.assign(样本="x" + labels["样本"]))


def test_rows_with_one_id_share_its_label(measurements, labels, read_joined):
    repeated = pd.concat([measurements, measurements.assign(a=measurements["a"] + 1)])
    data = read_joined(repeated, labels, group="Probe")
    assert data.y.tolist() == CLASSES * 2
    assert data.groups.tolist() == IDS * 2


def test_other_columns_are_never_features(measurements, labels, read_joined):
    labels = labels.sort_index().assign(
        Tier=[f"K{index % 12}" for index in range(24)], dose=np.arange(24) / 7, a=list("xy") * 12
    )
    measurements["class"] = CLASSES
    with pytest.raises(ValueError, match=r"label column of .*labels\.csv"):
        read_joined(measurements, labels)
    data = read_joined(measurements, labels, target="befund")
    assert data.X.columns.tolist() == ["a", "b"]
    np.testing.assert_allclose(data.X["a"], measurements["a"])
    assert data.ids.columns.tolist() == ["Probe", "Tier"]
    grouped = read_joined(measurements, labels, target="Befund", group="Tier")
    assert grouped.groups.tolist() == labels["Tier"].tolist()
    with pytest.raises(ValueError, match="never features"):
        read_joined(measurements, labels, target="Befund", keep="dose")


def test_schema_reads_files_with_and_without_labels(measurements, labels, read_joined, write_data):
    schema = read_joined(measurements, labels).schema
    [batch] = read_batches(write_data(measurements.to_csv(index=False, header=False)), schema)
    assert batch.y is None
    np.testing.assert_allclose(batch.X, measurements[["a", "b"]])
    renamed = write_data(labels.set_axis(["name", "result"], axis=1), "other.csv")
    test_set = read_test_set(write_data(measurements[:9]), schema, labels=renamed)
    assert test_set.y.tolist() == CLASSES[:9]


@pytest.mark.parametrize(
    ("data_ids", "label_ids", "expected"),
    [
        ("set/a/1.png set/b/1.png", "b/1 a\\1.PNG", [1, 0]),
        ("s1.happy.png s1.sad.png", "s1.sad s1.happy", [1, 0]),
        ("x/007.png x/8.png", "8.jpg /data/y/7.png", [1, 0]),
        ("a1 A1", "A1 a1", [1, 0]),
        ("a/1.png b/1.png", "1.png", [AMBIGUOUS_ID, AMBIGUOUS_ID]),
        ("a/1.png b/1.png", "a/1.png", [0, UNMATCHED_ID]),
        ("12/2020 S1.1", "13/2020 S1.2", [UNMATCHED_ID, UNMATCHED_ID]),
    ],
)
def test_match_ids_returns_unique_matches(data_ids, label_ids, expected):
    assert match_ids(data_ids.split(), label_ids.split()).tolist() == expected


@pytest.mark.parametrize("template", ["{}", "{}.png", "D:\\photos\\set\\{}.PNG"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_labels_file_is_found_among_the_images(template, is_zipped, labels, write_images):
    path = write_images(f"set/{name}.png" for name in IDS)
    labels = labels.assign(样本=labels["样本"].map(template.format), Tier=labels.index % 12)
    labels.to_csv(path / "set" / "Liste.csv", index=False)
    if is_zipped:
        path = shutil.make_archive(path, "zip", path)
    data = read_dataset(path, labels="Liste.csv", group="tier")
    numbers = [int(name.removeprefix("set/P").removesuffix(".png")) for name in data.X.paths]
    assert data.y.tolist() == [CLASSES[number] for number in numbers]
    assert data.groups.tolist() == [str(number % 12) for number in numbers]
    assert data.metadata.columns.tolist() == ["Tier"]
    assert "pass labels='set/Liste.csv'" in read_dataset(path).notes[-1]


def test_unlabeled_image_is_an_error_outside_the_test_directory(labels, write_images, write_data):
    path = write_images([*(f"train/{name}.png" for name in IDS), "test/new.png"])
    data = read_dataset(path, labels=write_data(labels))
    assert (len(data.y), data.test) == (24, None)
    with pytest.raises(ValueError, match=r"lacks 1 id of the data: 'train/extra\.png'"):
        read_dataset(write_images(["train/extra.png"]), labels=write_data(labels))


def test_labels_file_with_only_groups_keeps_the_directory_classes(write_images, write_data):
    path = write_images(["a/1.png", "a/2.png", "b/3.png", "b/4.png"])
    data = read_dataset(path, labels=write_data("file,donor\n1,u\n2,u\n3,v\n4,w\n"), group="donor")
    assert (data.y.tolist(), data.groups.tolist()) == (list("aabb"), list("uuvw"))
