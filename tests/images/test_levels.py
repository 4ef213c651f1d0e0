"""One scale and one background for a set of images, in training and in prediction."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from separa import HuMoments, load, read_dataset, save
from separa.images.pixels import Pixels

LEVELS = (np.arange(48).reshape(6, 8) * 85 + 3).astype(np.uint16)
RGB = np.dstack([LEVELS] * 3)
OPAQUE = np.full_like(LEVELS, 65535)
MASK = np.zeros((12, 12), bool)
MASK[2:9, 3:6] = MASK[7:9, 3:10] = True


def encode_tiff(pixels, photometric=1, byte_order="<", is_compressed=False, extra_tags=()):
    channel_count = np.atleast_3d(pixels).shape[2]
    strip = pixels.astype(pixels.dtype.newbyteorder(byte_order)).tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    tags = {
        256: pixels.shape[1],
        257: pixels.shape[0],
        258: 8 * pixels.itemsize,
        259: 8 if is_compressed else 1,
        262: photometric,
        273: 8,
        277: channel_count,
        279: len(strip),
        339: "uif".index(pixels.dtype.kind) + 1,
        **dict(extra_tags),
    }
    strip += b"\0" * (len(strip) % 2)
    entries = [struct.pack(f"{byte_order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags)]
    header = b"II" if byte_order == "<" else b"MM"
    header += struct.pack(f"{byte_order}HI", 42, 8 + len(strip))
    return b"".join([header, strip, struct.pack(f"{byte_order}H", len(tags)), *entries, bytes(4)])


def encode_png(pixels):
    height, width, channel_count = pixels.shape
    color_type = {2: 4, 3: 2, 4: 6}[channel_count]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def read_images(path):
    return read_dataset(path, require_labels=False).X


def write_images(directory, arrays):
    directory.mkdir(exist_ok=True)
    for index, array in enumerate(arrays):
        Image.fromarray(array).save(directory / f"{index}.png")
    return read_images(directory)


def make_transparent(level):
    return np.dstack([np.full(MASK.shape, level), 255 * MASK]).astype(np.uint8)


FILES = {
    "int16.tif": encode_tiff(LEVELS.astype(np.int16)),
    "int32.tif": encode_tiff(LEVELS.astype(np.int32), byte_order=">"),
    "uint32.tif": encode_tiff(LEVELS.astype(np.uint32)),
    "white_is_zero.tif": encode_tiff(~LEVELS, 0),
    "white_is_zero_deflate.tif": encode_tiff(~LEVELS, 0, ">", is_compressed=True),
    "rgb.tif": encode_tiff(RGB, 2),
    "rgb_big_endian.tif": encode_tiff(RGB, 2, ">"),
    "rgb_deflate.tif": encode_tiff(RGB, 2, ">", is_compressed=True),
    "rgb_rotated.tif": encode_tiff(np.rot90(RGB), 2, extra_tags={274: 6}),
    "premultiplied.tif": encode_tiff(np.dstack([RGB, OPAQUE]), 2, extra_tags={338: 1}),
    "cmyk.tif": encode_tiff(np.dstack([0 * RGB, ~LEVELS]), 5),
    "rgb.png": encode_png(RGB),
    "rgba.png": encode_png(np.dstack([RGB, OPAQUE])),
    "gray_alpha.png": encode_png(np.dstack([LEVELS, OPAQUE])),
    "rgb.ppm": b"P6 8 6 65535\n" + RGB.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("name", FILES)
def test_high_bit_depth_files_decode_to_the_same_levels(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    rows = Pixels().fit_transform(read_images(tmp_path))
    np.testing.assert_allclose(rows[0], LEVELS.ravel() / 65535, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "outlier"), [("i1", -1), ("i2", -1), ("i4", -1), ("i4", 70_000), ("u4", 2**31 + 5)]
)
def test_one_outlier_pixel_does_not_change_the_scale(dtype, outlier, tmp_path):
    pixels = (LEVELS // 40).astype(dtype)
    (tmp_path / "1.tif").write_bytes(encode_tiff(pixels))
    pixels[0, 0] = outlier
    (tmp_path / "2.tif").write_bytes(encode_tiff(pixels))
    rows = Pixels().fit_transform(read_images(tmp_path))
    np.testing.assert_array_equal(rows[0, 1:], rows[1, 1:])
    assert rows[1, 0] / rows[1, -1] == pytest.approx(outlier / pixels[-1, -1])


def test_full_range_8_and_16_bit_files_share_a_scale(tmp_path):
    pixels = (LEVELS // 16).astype(np.uint8)
    rows = Pixels().fit_transform(write_images(tmp_path, [pixels, pixels * np.uint16(257)]))
    np.testing.assert_allclose(rows[0], rows[1], rtol=1e-6)


def test_mixed_12_bit_and_8_bit_levels_raise(tmp_path):
    images = write_images(tmp_path, [(LEVELS // 16).astype(np.uint8), LEVELS])
    for training, query in [(images, images), (images[:1], images[1:]), (images[1:], images[:1])]:
        with pytest.raises(ValueError, match=r"\.png' and the other uint\d+ images.*bit depth"):
            Pixels().fit(training).transform(query)


@pytest.mark.parametrize(
    ("object_levels", "expected"), [((200, 255), 0), ((0, 20, 90), 1), ((0, 255), 0.5)]
)
def test_transparency_has_one_background(object_levels, expected, tmp_path):
    images = write_images(tmp_path / "set", map(make_transparent, object_levels))
    assert {image[0, 0] for image in images} == {images[1:][0][0, 0]} == {round(255 * expected)}
    model = Pixels().fit(images)
    rows = model.transform(images)
    np.testing.assert_allclose(rows[:, 0], expected, atol=1 / 255)
    save(model, tmp_path / "model")
    for path, row in zip(images.paths, rows, strict=True):
        single = read_images(tmp_path / "set" / path)
        np.testing.assert_array_equal(load(tmp_path / "model").transform(single)[0], row)


def test_transparency_takes_the_background_of_opaque_training_images():
    on_white = np.where(MASK, 100, 255).astype(np.uint8)
    rows = Pixels().fit([on_white]).transform([on_white, make_transparent(100)])
    np.testing.assert_array_equal(rows[0], rows[1])


def test_silhouettes_do_not_depend_on_the_other_images(tmp_path):
    images = write_images(tmp_path, map(make_transparent, range(0, 256, 32)))
    expected = HuMoments().transform([MASK])
    np.testing.assert_allclose(HuMoments().transform(images), expected.repeat(8, axis=0))
