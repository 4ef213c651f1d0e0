"""Gray levels of images as features."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
lazy from PIL import Image as Pillow

from separa._base.constraints import NONE, Constraint, check_parameters, fitted, parameter
from separa._base.estimator import Estimator, estimator
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa._runtime.memory import check_memory_available
from separa._runtime.threads import map_threads, split_range
from separa.images.gray import (
    ImageArray,
    choose_background,
    convert_to_gray,
    format_image_name,
    get_image,
    get_white_level,
    sample_images,
    validate_images,
)

DEFAULT_MAX_PIXELS = 128 * 128
# 12-bit data in a 16-bit file reaches 1/16 of white.
_MAX_INTENSITY_SCALE_RATIO = 12
_IMAGE_SIZE_CONSTRAINT = Constraint(
    "(height, width) as positive integers",
    lambda size: (
        np.shape(size) == (2,) and all(isinstance(n, int | np.integer) and n > 0 for n in size)
    ),
)


@estimator
class Pixels(TransformerMixin, Estimator):
    """Transformer that resizes images to one size and flattens their gray levels.

    Parameters
    ----------
    size : tuple of (height, width), default=None
        The output size in pixels. None uses the median size of the training images, scaled down
        to at most 16,384 pixels.

    Attributes
    ----------
    size_ : ndarray of shape (2,)
        The height and width that images are resized to.
    background_ : float
        The level that fills transparent pixels, from 0 for black to 1 for white.
    pixel_type_ : str
        The dtype of the brightest sampled training image.
    max_level_ : float
        That image's maximum as a fraction of white, rounded up to a power of 2. Images of another
        dtype raise ValueError if their maximum differs from it more than 12-fold.

    See Also
    --------
    separa.HuMoments : Features that are invariant to translation, rotation and scale.

    Notes
    -----
    Color is converted to luma, 0.299 R + 0.587 G + 0.114 B. Unsigned integers are divided by the
    maximum of their dtype, which maps them to [0, 1]. Resizing is bilinear, and does not preserve
    the aspect ratio.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.array([[0, 255], [255, 0]], np.uint8)
    >>> Pixels().fit_transform([image]).tolist()
    [[0.0, 1.0, 1.0, 0.0]]
    """

    _: KW_ONLY
    size: tuple[int, int] | None = parameter(None, NONE, _IMAGE_SIZE_CONSTRAINT)

    size_: IntArray = fitted("int", 2)
    background_: float | None = fitted("float", optional=True)
    pixel_type_: str | None = fitted("text", optional=True)
    max_level_: float | None = fitted("float", optional=True)

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Choose the size and the background level from a sample of the images.

        Parameters
        ----------
        X : ndarray of shape (n_images, height, width), or sequence of images
            A stack, a list of images of any sizes, or the images of ``read_dataset``. Each image
            may have a last axis of color and alpha channels.
        y : None
            Ignored.

        Returns
        -------
        self : Pixels
            The fitted transformer.
        """
        check_parameters(self)
        shapes, max_levels = [], dict[str, float]()

        def record_image(image: ImageArray) -> ImageArray:
            shapes.append(image.shape[:2])
            pixel_type, level = image.dtype.name, _compute_max_level(convert_to_gray(image, 0))
            max_levels[pixel_type] = max(level, max_levels.get(pixel_type, 0))
            return image

        self.background_ = choose_background(map(record_image, sample_images(validate_images(X))))
        if self.size is None:
            size: FloatArray = np.median(shapes, axis=0)
            shrink_factor = max(1, np.sqrt(size.prod() / DEFAULT_MAX_PIXELS))
            self.size_ = np.maximum(1, size / shrink_factor).astype(int)
        else:
            self.size_ = np.array(self.size)
        self.pixel_type_ = max(sorted(max_levels), key=max_levels.__getitem__)
        # Rounded, so that the folds of an evaluation learn the same state and share features.
        self.max_level_ = float(2 ** np.ceil(np.log2(max_levels[self.pixel_type_] or 1)))
        self._build_derived_state()
        return self

    def transform(self, X: Any) -> FloatArray:
        """Convert each image to a row of gray levels.

        Parameters
        ----------
        X : ndarray of shape (n_images, height, width), or sequence of images
            A stack, a list of images of any sizes, or the images of ``read_dataset``. Each image
            may have a last axis of color and alpha channels.

        Returns
        -------
        features : ndarray of shape (n_images, size_[0] * size_[1]), dtype float32
            The gray levels in row-major order.
        """
        check_is_fitted(self, "size_")
        images, (height, width) = validate_images(X), self.size_.tolist()
        byte_count = 4 * len(images) * height * width
        operation = f"Storing {len(images):,} images of {height} × {width} pixels"
        check_memory_available(byte_count, operation, "Use fewer or smaller images.")
        features = np.empty((len(images), height * width), np.float32)
        pixel_types, max_levels = np.empty(len(images), object), np.zeros(len(images))

        def fill_block(block: slice) -> None:
            for i in range(block.start, block.stop):
                gray = convert_to_gray(get_image(images, i), self.background_)
                features[i] = _resize_image(gray, height, width).ravel()
                pixel_types[i] = gray.dtype.name
                if pixel_types[i] != self.pixel_type_:
                    max_levels[i] = _compute_max_level(gray)
                if not np.isfinite(features[i]).all():
                    raise ValueError(f"{format_image_name(images, i)} holds NaN or infinity.")

        map_threads(fill_block, split_range(len(images), 16), title="Pixels")
        self._check_scale(images, pixel_types, max_levels)
        return features

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> LabelArray:
        """Return the names of the output features.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        names : ndarray of shape (size_[0] * size_[1],)
            ``pixel_ROW_COLUMN``, with zero-based indices.
        """
        check_is_fitted(self, "size_")
        return np.array([f"pixel_{y}_{x}" for y, x in np.ndindex(*self.size_)], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _check_scale(self, images: Any, pixel_types: LabelArray, max_levels: FloatArray) -> None:
        """Raise if a pixel type's levels are on another scale, which no file header declares."""
        if not self.max_level_:
            return
        for pixel_type in sorted(set(pixel_types)):
            indices = np.flatnonzero(pixel_types == pixel_type)
            index = indices[max_levels[indices].argmax()]
            ratio = max_levels[index] / self.max_level_
            if ratio and not 1 / _MAX_INTENSITY_SCALE_RATIO <= ratio <= _MAX_INTENSITY_SCALE_RATIO:
                raise ValueError(
                    f"{format_image_name(images, index)} and the other {pixel_type} images reach "
                    f"{max_levels[index]:.3g} of white, but the {self.pixel_type_} training images "
                    f"reach about {self.max_level_:.3g}, so their scales differ. Save all images "
                    "with the same bit depth and scale."
                )

    def _build_derived_state(self) -> None:
        if self.size_.min() < 1:
            raise ValueError(f"size_ must be positive, got {self.size_.tolist()}.")


def _compute_max_level(gray: ImageArray) -> float:
    """Return the maximum as a fraction of white, or 0 if it is negative or not finite."""
    level = float(gray.max()) / get_white_level(gray)
    return level if 0 < level < np.inf else 0.0


def _resize_image(image: ImageArray, height: int, width: int) -> FloatArray:
    levels = image.astype(np.float32) / np.float32(get_white_level(image))
    if image.shape == (height, width):
        return levels
    return np.asarray(Pillow.fromarray(levels).resize((width, height), Pillow.Resampling.BILINEAR))
