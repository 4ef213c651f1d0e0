"""Training and test directories, groups and name prefixes in a set of images."""

import pytest
from PIL import Image

from separa import read_dataset
from separa.io.readers.dataset import read_batches, read_test_set


@pytest.fixture
def write_images(tmp_path):
    def write_files(paths):
        for path in paths.split():
            (file := tmp_path / "good" / path).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4)).save(file)
        return tmp_path / "good"

    return write_files


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("all/train/{}/{}.png", "all/test/{}/{}.png"),
        ("train{1}/{0}/{1}.png", "test/{}/{}.png"),
        ("val/{}/{}.png", "test/{}/{}.png"),
        ("Training/{}/{}.png", "Validation/{}/{}.png"),
        ("seg_train/seg_train/{}/{}.png", "seg_test/{}/{}.png"),
        ("{}/train/{}.png", "{}/test/{}.png"),
        ("TrainSet/{}_{}.png", "TestSet/{}_{}.png"),
        ("训练集/{}/{}.png", "测试集/{}/{}.png"),
        ("entrenamiento/{}/{}.png", "prueba/{}/{}.png"),
    ],
)
def test_test_directory_is_held_out(training, test, write_images):
    training_paths = [training.format(name, n) for name in ("cat", "dog") for n in (1, 2)]
    test_paths = [test.format(name, 3) for name in ("Cat", "dog")]
    path = write_images(" ".join(training_paths + test_paths))
    data = read_dataset(path)
    expected = zip(training_paths, ["cat", "cat", "dog", "dog"], strict=True)
    assert list(zip(data.X.paths, data.y, strict=True)) == sorted(expected)
    assert (data.test.X.paths, data.test.y.tolist()) == (test_paths, ["cat", "dog"])
    assert read_test_set(path, None).X.paths == test_paths
    [batch] = read_batches(path, None)
    assert len(batch.X) == 6


def test_validation_and_other_directories_are_not_trained_on(write_images):
    paths = "train/a/1.png train/b/2.png val/a/3.png test/b/4.png extra/a/5.png"
    data = read_dataset(write_images(paths))
    assert data.X.paths == ["train/a/1.png", "train/b/2.png"]
    assert (data.validation.X.paths, data.test.X.paths) == (["val/a/3.png"], ["test/b/4.png"])
    assert "Dropped 1 other image: 'extra/a/5.png'." in data.notes


@pytest.mark.parametrize("test_path", ["test/3.png", "test/unknown/3.png"])
def test_unlabeled_test_directory_is_dropped(test_path, write_images):
    data = read_dataset(write_images(f"train/a/1.png train/b/2.png {test_path}"))
    assert (data.y.tolist(), data.test) == (["a", "b"], None)


def test_top_level_image_does_not_affect_class_detection(write_images):
    data = read_dataset(write_images("cover.png train/a/1.png train/b/2.png"))
    assert data.y.tolist() == ["a", "b"]


def test_classes_named_like_splits_are_classes(write_images):
    data = read_dataset(write_images("car/1.png test_tube/1.png train/1.png"))
    assert data.y.tolist() == ["car", "test_tube", "train"]


@pytest.mark.parametrize(
    ("group", "expected"),
    [(2, "u u v w"), ("-1", "u u v w"), (r"^(\w+?)_", "x y x z"), (r"/([uvw])/", "u u v w")],
)
def test_groups_are_extracted_by_level_or_pattern(group, expected, write_images):
    path = write_images("s/a/u/x_1.png s/a/u/y_2.png s/a/v/x_3.png s/b/w/z_4.png")
    data = read_dataset(path, group=group)
    assert data.groups.tolist() == expected.split()
    assert any(note.startswith("3 groups by") for note in data.notes)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (2, r"no value for 1 image: 'b/2\.png'"),
        ("x", r"'b/2\.png'"),
        ("(", "regular"),
        (0, "got 0"),
    ],
)
def test_invalid_group_is_an_error(group, message, write_images):
    with pytest.raises(ValueError, match=message):
        read_dataset(write_images("a/u/x.png b/2.png"), group=group)


@pytest.mark.parametrize(
    "template",
    ["exp{0}_num_{0}{1}.jpg", "Versuch{}-00{}.png", "2024010{}_{}.png", "ok/run_{}_{}.png"],
)
def test_numbered_runs_are_one_class(template, write_images):
    path = write_images(" ".join(template.format(run, n) for run in "123" for n in "45"))
    assert set(read_dataset(path).y) == {"ok" if "/" in template else "good"}


@pytest.mark.parametrize("template", ["obj{}__{}.png", "class{}_{}.png", "{}_{}.png"])
def test_numbered_classes_stay_classes(template, write_images):
    path = write_images(" ".join(template.format(label, n) for label in "123" for n in "45"))
    assert len(set(read_dataset(path).y)) == 3


def test_target_pattern_names_the_classes(write_images):
    path = write_images("exp1_1.png exp1_2.png exp2_1.png exp2_2.png")
    assert read_dataset(path, "^[^_]+").y.tolist() == ["exp1", "exp1", "exp2", "exp2"]
