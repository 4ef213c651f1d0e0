import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from oracles.moments import compute_hu_moments
from separa import HuMoments, NearestMeanClassifier

RAW = {"roots": False, "mirror_invariant": False}
CORNERS = np.array([(-0.6, -0.5), (0.7, -0.3), (0.0, 0.0), (0.1, 0.7), (-0.4, 0.4)])


def draw_shape(size=96, degrees=0, corners=CORNERS):
    """Draw an asymmetric white polygon on a black background."""
    rotated = (corners @ [1, 1j]) * np.exp(1j * np.radians(degrees))
    image = Image.new("L", (size, size))
    points = (rotated + 1 + 1j) * size / 2
    ImageDraw.Draw(image).polygon([(z.real, z.imag) for z in points], 255)
    return np.array(image)


def compute_hu(image, **parameters):
    return HuMoments(**parameters).transform([image])[0]


@pytest.mark.parametrize("silhouette", [True, False])
def test_invariants_match_hand_computed_values(silhouette):
    h = compute_hu([[1, 0, 0], [1, 0, 0], [1, 1, 0]], silhouette=silhouette, **RAW)
    np.testing.assert_allclose(h[[0, 6]], [7 / 32, -9 / 8388608])


@given(st.integers(2, 70), st.integers(2, 70), st.sampled_from(["u1", ">u2", "f4", "f8"]))
def test_gray_moments_match_oracle(height, width, dtype):
    white = {"u1": 255, ">u2": 65535}.get(dtype, 1)
    levels = np.random.default_rng(height * width).random((3, height, width)) ** 3 * white
    stack = np.pad(levels, [(0, 0), (1, 2), (3, 1)]).astype(dtype)
    actual = HuMoments(silhouette=False, **RAW).transform(stack)
    np.testing.assert_allclose(
        actual, [compute_hu_moments(image.astype(float) / white) for image in stack], 1e-6
    )


def test_invariants_keep_precision_far_from_origin():
    padded = np.pad(draw_shape(24), [(1500, 0), (1200, 0)])
    np.testing.assert_allclose(
        compute_hu(padded, **RAW), compute_hu_moments(draw_shape(24) / 255), rtol=1e-6
    )


def test_roots_and_mirror_invariant_match_definition():
    h = compute_hu_moments(draw_shape() / 255)
    roots = np.sign(h) * np.abs(h) ** (1 / np.array([1, 2, 2, 2, 4, 3, 4]))
    np.testing.assert_allclose(compute_hu(draw_shape(), mirror_invariant=False), roots)
    np.testing.assert_allclose(compute_hu(draw_shape()[::-1], **RAW), h * [1, 1, 1, 1, 1, 1, -1])
    np.testing.assert_allclose(compute_hu(draw_shape()[::-1]), compute_hu(draw_shape()))


@pytest.mark.parametrize("silhouette", [True, False])
def test_transform_invariant_to_translation_rotation_scale_and_polarity(silhouette):
    model, image = HuMoments(silhouette=silhouette, mirror_invariant=False), draw_shape(400)
    exact = model.transform([image, np.rot90(image), np.pad(image, (3, 40)), 255 - image])
    np.testing.assert_allclose(exact, exact[[0] * 4])
    redrawn = model.transform([draw_shape(400, 37), draw_shape(250, 200), draw_shape(640)])
    np.testing.assert_allclose(redrawn, exact[[0] * 3], rtol=0.03)


def make_transparent(level):
    return np.dstack([np.full((96, 96, 3), level, np.uint8), draw_shape()])


REPRESENTATIONS = {
    "booleans": lambda: draw_shape() > 0,
    "lists": lambda: draw_shape().tolist(),
    "floats with an offset": lambda: draw_shape() / 7.0 - 1000,
    "twelve bits": lambda: draw_shape().astype(np.uint16) * 16,
    "dark on gray": lambda: 150 - draw_shape() // 3,
    "shaded": lambda: (draw_shape() * np.linspace(0.3, 1, 96)).astype(np.uint8),
    "red": lambda: np.dstack([draw_shape(), 0 * draw_shape(), 0 * draw_shape()]),
    "white in alpha": lambda: make_transparent(255),
    "black in alpha": lambda: make_transparent(0),
    "a palette": lambda: Image.fromarray(draw_shape()).convert("P"),
    "Fortran order": lambda: np.asfortranarray(draw_shape()),
}


@pytest.mark.parametrize("name", REPRESENTATIONS)
def test_silhouette_invariant_to_image_representation(name):
    np.testing.assert_allclose(
        compute_hu(REPRESENTATIONS[name](), **RAW), compute_hu_moments(draw_shape() > 0)
    )


@pytest.mark.parametrize(("background", "contrast"), [(30, 120), (220, -120)])
def test_silhouette_excludes_noise(background, contrast, rng):
    photo = background + contrast * (draw_shape(200) > 0) + rng.normal(0, 8, (200, 200))
    actual = compute_hu(photo.clip(0, 255).astype(np.uint8))
    np.testing.assert_allclose(actual, compute_hu(draw_shape(200)), rtol=0.03)


def test_silhouette_drops_isolated_pixel_and_keeps_thin_line():
    image = draw_shape()
    image[2, 90] = 255
    np.testing.assert_allclose(compute_hu(image), compute_hu(draw_shape()))
    line = np.pad(np.eye(20), 5)
    np.testing.assert_allclose(compute_hu(line, **RAW), compute_hu_moments(line), atol=1e-12)


def test_silhouette_of_tight_crop_is_not_inverted():
    t_shape = np.full((30, 30), 255, np.uint8)
    t_shape[8:, :10] = t_shape[8:, 16:] = 0
    np.testing.assert_allclose(compute_hu(t_shape, **RAW), compute_hu_moments(t_shape > 0))


@pytest.mark.parametrize("silhouette", [True, False])
@pytest.mark.parametrize("image", [np.zeros((5, 7)), np.pad([[1.0]], 3), np.ones((1, 1))])
def test_blank_image_and_single_pixel_give_zeros(silhouette, image):
    np.testing.assert_allclose(compute_hu(image, silhouette=silhouette), 0, atol=1e-6)


def test_transform_preserves_order_across_dtypes_and_blocks(monkeypatch):
    monkeypatch.setattr("separa.images.hu._HU_BLOCK_PIXELS", 5000)
    images = [draw_shape(20 + 3 * k, 25 * k).astype("u1" if k % 3 else "f8") for k in range(14)]
    expected = [compute_hu_moments(image > 0) for image in images]
    np.testing.assert_allclose(HuMoments(**RAW).transform(images), expected, rtol=1e-6)


@pytest.mark.parametrize("silhouette", [True, False])
@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([np.eye(4), np.diag([1, np.nan, 1])], "Image 1 holds NaN"),
        ([np.diag([1, np.inf, 1])], "Image 0 holds NaN or infinity"),
        (np.eye(4), "single image in a list"),
        (np.ones((40, 50, 3)), "looks like one color image"),
        ([np.ones((3, 9, 9))], "four channels"),
        ([np.eye(3) * 1j], "real numbers"),
        ([], "no images"),
    ],
)
def test_transform_rejects_invalid_images(silhouette, images, message):
    with pytest.raises(ValueError, match=message):
        HuMoments(silhouette=silhouette).transform(images)


def test_pipeline_classifies_transformed_shapes():
    outlines = CORNERS, CORNERS[:3], CORNERS[[0, 1, 3]]
    model = clone(make_pipeline(HuMoments(), NearestMeanClassifier()))
    model.set_output(transform="pandas")
    model.fit([draw_shape(corners=corners) for corners in outlines], list("abc"))
    queries = [draw_shape(150, 70, corners)[::-1] for corners in outlines]
    assert model.predict(queries).tolist() == list("abc")
    assert model[-1].feature_names_in_.tolist() == [f"h{k}" for k in range(1, 8)]
    with pytest.raises(ValueError, match="roots"):
        HuMoments(roots="yes").fit([draw_shape()])
