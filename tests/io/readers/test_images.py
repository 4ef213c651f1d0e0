"""Directories and zip archives of images."""

import pickle
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from separa import HuMoments, read_dataset
from separa.io.readers.dataset import read_batches

L_SHAPE = np.zeros((48, 64), np.uint8)
L_SHAPE[8:40, 8:16] = L_SHAPE[32:40, 8:48] = 255


@pytest.fixture
def write_images(tmp_path):
    """A function that writes an image to each path, and returns their root directory."""

    def write_files(*paths, image=L_SHAPE):
        for path in paths:
            (file := tmp_path / "images" / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(file)
        return tmp_path / "images"

    return write_files


def decode_first_image(path):
    return read_dataset(path, require_labels=False).X[0]


def make_reversed_palette_image():
    image = Image.fromarray((L_SHAPE == 0).astype(np.uint8)).convert("P")
    image.putpalette([255, 255, 255, 0, 0, 0])
    return image


LEVELS_16_BIT = L_SHAPE.astype(np.uint16) * 16
GRAY, GRAY_16_BIT = Image.fromarray(L_SHAPE), Image.fromarray(LEVELS_16_BIT)
FILES = {
    **{f"gray.{kind}": GRAY for kind in ("png", "BMP", "pgm", "tif", "gif", "jpg")},
    **{f"16bit.{kind}": GRAY_16_BIT for kind in ("png", "pgm", "tiff")},
    "palette.png": make_reversed_palette_image(),
    "color.png": Image.fromarray(np.dstack([L_SHAPE, L_SHAPE // 2, 0 * L_SHAPE])),
    "cmyk.tif": GRAY.convert("CMYK"),
    "bits.pbm": GRAY.convert("1"),
    "float.tif": GRAY.convert("F"),
    "dark on light.png": Image.fromarray(255 - L_SHAPE),
    "black in alpha.png": Image.fromarray(np.dstack([0 * L_SHAPE] * 3 + [L_SHAPE])),
    "white in alpha.png": Image.fromarray(np.dstack([0 * L_SHAPE + 255, L_SHAPE])),
}


@pytest.mark.parametrize("name", FILES)
def test_moments_are_invariant_to_file_format(name, tmp_path):
    FILES[name].save(tmp_path / name)
    actual, expected = HuMoments().transform([decode_first_image(tmp_path / name), L_SHAPE])
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("name", "levels"),
    [("palette.png", L_SHAPE), ("16bit.png", LEVELS_16_BIT), ("16bit.pgm", LEVELS_16_BIT)],
)
def test_levels_are_exact(name, levels, tmp_path):
    FILES[name].save(tmp_path / name)
    np.testing.assert_array_equal(decode_first_image(tmp_path / name), levels, strict=True)


@pytest.mark.parametrize("name", ["phone.jpg", "phone.png", "scan.tif"])
def test_exif_orientation_is_applied(name, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(L_SHAPE)).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(decode_first_image(tmp_path / name) > 127, L_SHAPE > 127)


@pytest.mark.parametrize(
    ("paths", "classes"),
    [
        ("01/b.png 01/a/c.png 猫/a.png", "01 01 猫"),
        ("car/1.png train/1.png", "car train"),
        ("test_bad/1.png test_ok/1.png", "test_bad test_ok"),
        ("m_10mm_1.png m_10mm_2.png m_8mm_1.png m_8mm_2.png", "m_10mm m_10mm m_8mm m_8mm"),
        (
            "dev0-1.png dev0-2.png sea_snake-01.png sea_snake-02.png",
            "dev0 dev0 sea_snake sea_snake",
        ),
        ("set/cat1.png set/cat2.png set/dog1.png set/dog10.png", "cat cat dog dog"),
        ("s1.happy.png s1.sad.png s2.happy.png s2.sad.png", "s1 s1 s2 s2"),
        ("c_1_01.png c_1_02.png c_2_01.png c_2_02.png", "c_1 c_1 c_2 c_2"),
    ],
)
def test_classes_come_from_subdirectory_or_prefix(paths, classes, write_images):
    data = read_dataset(write_images(*paths.split()))
    assert data.y.tolist() == classes.split()
    assert data.ids["path"].tolist() == sorted(paths.split())


def test_images_without_classes_can_only_be_predicted(write_images):
    path = write_images("IMG_2.png", "IMG_1.png", "IMG_3.png", "IMG_4.png")
    with pytest.raises(ValueError, match="subdirectory"):
        read_dataset(path)
    [batch] = read_batches(path, None)
    assert batch.y is None
    assert batch.ids["path"].tolist() == [f"IMG_{n}.png" for n in range(1, 5)]


def test_non_image_files_are_skipped_with_a_note(write_images):
    path = write_images("a/1.png", "b/1.png", "cover.png", ".thumbnails/1.png")
    for name in ("README", "a/.DS_Store", "a/._1.png"):
        (path / name).write_text("not an image")
    (path / "b" / "up").symlink_to(path)
    assert read_dataset(path).notes == [
        "Found 3 images.",
        "2 classes by subdirectory: 'a' (1), 'b' (1).",
        "Skipped 3 other files: 'README', 'a/.DS_Store', 'a/._1.png'.",
        "Dropped 1 image without a class: 'cover.png'.",
    ]


def test_zip_is_read_like_a_directory(write_images):
    write_images("set/a/1.png", "set/a/2.bmp")
    path = write_images("set/b/1.png", image=L_SHAPE[::2])
    (path / "__MACOSX").mkdir()
    (path / "__MACOSX" / "1.png").write_text("attributes")
    data = read_dataset(shutil.make_archive(path, "zip", path))
    assert data.y.tolist() == ["a", "a", "b"]
    images = pickle.loads(pickle.dumps(data.X[np.array([2, 0])]))
    np.testing.assert_equal(list(images), [L_SHAPE[::2], L_SHAPE])


@pytest.mark.parametrize("length", [0, 70])
def test_corrupt_image_error_names_the_file(length, write_images):
    path = write_images("a/1.png", "b/1.png")
    (path / "b/1.png").write_bytes((path / "a/1.png").read_bytes()[:length])
    with pytest.raises(ValueError, match=r"'b/1\.png' cannot be read"):
        HuMoments().transform(read_dataset(path).X)


def test_mismatched_input_type_raises(write_images, table, read_data, write_data):
    path = write_images("a/1.png", "b/1.png")
    with pytest.raises(ValueError, match="trained on a table"):
        list(read_batches(path, read_data(table).schema))
    with pytest.raises(ValueError, match="trained on images"):
        list(read_batches(write_data(table), None))
    with pytest.raises(ValueError, match=r"^ignore names a column"):
        read_dataset(path, ignore="day")


def test_moments_do_not_load_all_images_at_once(write_images, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    large = L_SHAPE.repeat(4, axis=0).repeat(4, axis=1)
    images = read_dataset(write_images(*(f"{n % 2}/{n}.bmp" for n in range(120)), image=large)).X
    HuMoments().transform(images[:1])
    tracemalloc.start()
    HuMoments().transform(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120 * large.nbytes / 4


def test_camera_prefixes_are_not_classes(write_images):
    with pytest.raises(ValueError, match="subdirectory"):
        read_dataset(write_images("IMG_1.jpg", "IMG_2.jpg", "PXL_1.jpg", "PXL_2.jpg"))


def test_zip_names_from_macos_and_powershell_are_decoded(write_images, write_data):
    image = (write_images("1.png") / "1.png").read_bytes()
    with zipfile.ZipFile(path := write_data(b""), "w") as archive:
        archive.writestr("nut\\1.png", image)
        archive.writestr("XXX/1.png", image)
    data = read_dataset(write_data(path.read_bytes().replace(b"XXX/", "猫/".encode())))
    assert data.y.tolist() == ["nut", "猫"]
    np.testing.assert_array_equal(data.X[0], L_SHAPE)


def test_heic_without_readable_copy_raises(write_images):
    path = write_images("a/1.jpg", "b/1.jpg")
    (path / "a/1.HEIC").touch()
    assert len(read_dataset(path).y) == 2
    (path / "a/2.HEIC").touch()
    with pytest.raises(ValueError, match=r"unsupported format: 'a/2\.HEIC'"):
        read_dataset(path)


def test_extra_page_raises_unless_it_is_a_preview(tmp_path):
    GRAY.save(path := tmp_path / "scan.tif", save_all=True, append_images=[GRAY.reduce(4)])
    np.testing.assert_array_equal(decode_first_image(path), L_SHAPE)
    GRAY.save(path, save_all=True, append_images=[GRAY])
    with pytest.raises(ValueError, match="several pages"):
        decode_first_image(path)
