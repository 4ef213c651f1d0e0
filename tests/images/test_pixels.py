import numpy as np
import pytest

from separa.images.pixels import Pixels


def test_transform_scales_levels_to_unit_interval(rng):
    image = rng.integers(256, size=(4, 6)).astype(np.uint8)
    variants = [image, image.astype(np.uint16) * 257, image / 255, np.dstack([image] * 3)]
    model = Pixels().fit(variants)
    np.testing.assert_allclose(model.transform(variants), [image.ravel() / 255] * 4, rtol=1e-6)
    assert model.get_feature_names_out()[[0, 7]].tolist() == ["pixel_0_0", "pixel_1_1"]


def test_transform_resizes_to_median_size():
    images = [np.repeat([[0.0, 1.0]], n, axis=0).repeat(n, axis=1) for n in (4, 4, 40)]
    model = Pixels().fit(images)
    assert model.size_.tolist() == [4, 8]
    np.testing.assert_allclose(model.transform(images)[2], images[0].ravel(), atol=0.13)


def test_size_is_capped_unless_given():
    photo = [np.zeros((256, 1024), np.uint8)]
    assert Pixels().fit(photo).size_.tolist() == [64, 256]
    assert Pixels(size=(3, 5)).fit_transform(photo).shape == (1, 15)


def test_transform_rejects_nan():
    with pytest.raises(ValueError, match="Image 1 holds NaN"):
        Pixels().fit_transform([np.eye(2), np.full((2, 2), np.nan)])
