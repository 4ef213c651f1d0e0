"""Hu's seven moment invariants of a shape.

The compiled loops process one image at a time, so that each stays in the cache. Images of any sizes
are concatenated in ``pixels``, with their heights and widths in ``shapes``. The workspace fits the
largest image: ``border`` has shape (2 × (height + width),), and ``sums`` has shape (4, width).
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from separa._base.constraints import BOOLEAN, check_parameters, parameter
from separa._base.estimator import Estimator, estimator
from separa._jit.compiler import Array, as_readonly_array, jit_entry_point, jit_helper
from separa._runtime.arrays import FloatArray, IntArray, LabelArray
from separa._runtime.threads import map_threads, split_range
from separa.images.gray import (
    ImageArray,
    convert_pixel_dtype,
    convert_to_gray,
    format_image_name,
    get_white_level,
    validate_images,
)

_HU_BLOCK_PIXELS = 2**21
_LAZY_IMAGES_PER_BLOCK = 8
_HU_ROOT_ORDERS = np.array([1, 2, 2, 2, 4, 3, 4])
# Rows are summed in blocks, with small constant weights that keep the sums in narrow integers.
_MOMENT_BLOCK_ROWS = 8
_BIN_COUNT = 256
# Contrast below this fraction of the maximum contrast is treated as blur or compression artifacts.
_MIN_SILHOUETTE_CONTRAST = 0.1
# (center_weight, min_votes) for ``_denoise_mask``, tried in order until the mask is not empty:
# a majority filter, removal of isolated pixels, and no filter.
_DENOISING_RULES = ((0, 5), (8, 10), (8, 9))


@jit_helper
def _copy_border_pixels(image: Array, border: Array) -> int:
    """Copy the border pixels in clockwise order, and return their number."""
    height, width = image.shape
    n = 0
    for x in range(width):
        border[n + x] = image[0, x]
    n += width
    for y in range(1, height):
        border[n + y - 1] = image[y, width - 1]
    n += height - 1
    if height > 1 and width > 1:
        for x in range(width - 1):
            border[n + x] = image[height - 1, width - 2 - x]
        n += width - 1
        for y in range(height - 2):
            border[n + y] = image[height - 2 - y, 0]
        n += height - 2
    return n


@jit_helper
def _estimate_quantile(values: Array, n: int, rank: int, bins: Array) -> float:
    """Return an element of ``values`` within 1/255 of their range of the given ``rank``."""
    low = high = values[0]
    for i in range(n):
        low, high = min(low, values[i]), max(high, values[i])
    if not 0 < high - low < np.inf:
        return low
    scale = (_BIN_COUNT - 1) / (high - low)
    for index in range(_BIN_COUNT):
        bins[0, index] = 0
    for i in range(n):
        index = min(_BIN_COUNT - 1, max(0, int((values[i] - low) * scale + 0.5)))
        bins[1, index] = min(bins[1, index], values[i]) if bins[0, index] else values[i]
        bins[0, index] += 1
    index, cumulative_count = 0, bins[0, 0]
    while cumulative_count <= rank and index < _BIN_COUNT - 1:
        index += 1
        cumulative_count += bins[0, index]
    return bins[1, index]


@jit_helper
def _estimate_background(
    border: Array, n: int, min_level: float, bins: Array
) -> tuple[float, float, bool]:
    """Return the border's background level, its standard deviation, and whether it is noisy."""
    min_count = equal_count = 0
    for i in range(n):
        min_count += border[i] == min_level
        equal_count += border[i] == border[0]
    if equal_count == n:
        return border[0], 0.0, False
    extremum_count = 0
    for i in range(1, n - 1):
        extremum_count += (border[i] - border[i - 1]) * (border[i] - border[i + 1]) > 0
    for i in (0, n - 1):
        previous, following = border[(i + n - 1) % n], border[(i + 1) % n]
        extremum_count += (border[i] - previous) * (border[i] - following) > 0
    # A tightly cropped light shape may cover most of the border.
    level = min_level if 3 * min_count >= n else _estimate_quantile(border, n, n // 2, bins)
    level_count = 0
    for i in range(n):
        border[i] = abs(border[i] - level)
        level_count += border[i] == 0
    if 5 * level_count > 4 * n:
        return level, 0.0, extremum_count >= 6
    # Four fifths of normal noise lies within 1.28 standard deviations.
    noise_std = _estimate_quantile(border, n, 4 * n // 5, bins) / 1.28
    return level, noise_std, extremum_count >= 6


@jit_helper
def _find_intensity_range(image: Array, minimums: Array, maximums: Array) -> tuple[float, float]:
    """Return the minimum (or NaN) and maximum. Reducing by column lets floats vectorize."""
    height, width = image.shape
    for x in range(width):
        minimums[x] = maximums[x] = image[0, x]
    for y in range(height):
        for x in range(width):
            value = image[y, x]
            minimums[x] = value if (value < minimums[x]) | (value != value) else minimums[x]
            maximums[x] = value if value > maximums[x] else maximums[x]
    low, high, has_nan = minimums[0], maximums[0], False
    for x in range(width):
        has_nan |= minimums[x] != minimums[x]
        low, high = min(low, minimums[x]), max(high, maximums[x])
    return np.nan if has_nan else np.float64(low), np.float64(high)


@jit_helper
def _threshold_image(image: Array, bounds: Array, raw_mask: Array) -> None:
    """Mark the pixels outside ``bounds`` in ``raw_mask``, which is padded by one pixel."""
    low, high = bounds[0], bounds[1]
    for x in range(raw_mask.shape[1]):
        raw_mask[0, x] = raw_mask[-1, x] = 0
    for y in range(image.shape[0]):
        raw_mask[y + 1, 0] = raw_mask[y + 1, -1] = 0
        for x in range(image.shape[1]):
            raw_mask[y + 1, x + 1] = (image[y, x] < low) | (image[y, x] > high)


@jit_helper
def _denoise_mask(raw_mask: Array, center_weight: int, min_votes: int, mask: Array) -> None:
    """Keep the pixels whose 3 × 3 sum, plus ``center_weight`` if set, reaches ``min_votes``."""
    weight, threshold = np.uint8(center_weight), np.uint8(min_votes)
    for y in range(mask.shape[0]):
        for x in range(mask.shape[1]):
            votes = np.uint8(weight * raw_mask[y + 1, x + 1])
            for row in range(3):
                for column in range(3):
                    votes = np.uint8(votes + raw_mask[y + row, x + column])
            mask[y, x] = votes >= threshold


def _make_moment_helper(dtype: type) -> Any:
    @jit_helper(fastmath={"contract", "reassoc"})
    def fill_central_moments(image: Array, sums: Array, out: Array) -> None:
        """Write μ00, μ20, μ11, μ02, μ30, μ21, μ12, μ03. ``sums[q, x]`` is Σ y^q f of column x."""
        height, width = image.shape
        for q in range(4):
            for x in range(width):
                sums[q, x] = 0
        blocked_height = height - height % _MOMENT_BLOCK_ROWS
        for start in range(0, blocked_height, _MOMENT_BLOCK_ROWS):
            c = np.float64(start + 3 - height // 2)
            for x in range(width):
                s0 = s1 = s2 = s3 = dtype(0)
                for row in range(_MOMENT_BLOCK_ROWS):
                    f, t = dtype(image[start + row, x]), row - 3
                    s0 = dtype(s0 + f)
                    s1 = dtype(s1 + dtype(t) * f)
                    s2 = dtype(s2 + dtype(t * t) * f)
                    s3 = dtype(s3 + dtype(t * t * t) * f)
                order1 = s1 + c * s0
                order2 = s2 + c * (s1 + order1)
                sums[0, x] += s0
                sums[1, x] += order1
                sums[2, x] += order2
                sums[3, x] += s3 + c * (2.0 * s2 + c * s1 + order2)
        for y in range(blocked_height, height):
            c = np.float64(y - height // 2)
            for x in range(width):
                sums[0, x] += image[y, x]
                sums[1, x] += c * image[y, x]
                sums[2, x] += c * c * image[y, x]
                sums[3, x] += c * c * c * image[y, x]
        _centralize_moments(sums, width, out)

    return fill_central_moments


@jit_helper(fastmath={"contract", "reassoc"})
def _centralize_moments(sums: Array, width: int, out: Array) -> None:
    mass = m10 = m01 = m02 = m03 = 0.0
    for x in range(width):
        mass += sums[0, x]
        m10 += x * sums[0, x]
        m01 += sums[1, x]
        m02 += sums[2, x]
        m03 += sums[3, x]
    mean_x, mean_y = m10 / mass, m01 / mass
    m20 = m11 = m30 = m21 = m12 = 0.0
    for x in range(width):
        dx = x - mean_x
        order1 = sums[1, x] - mean_y * sums[0, x]
        m20 += dx * dx * sums[0, x]
        m30 += dx * dx * dx * sums[0, x]
        m11 += dx * order1
        m21 += dx * dx * order1
        m12 += dx * (sums[2, x] - mean_y * (sums[1, x] + order1))
    out[0], out[1], out[2], out[3] = mass, m20, m11, m02 - mean_y * m01
    out[4], out[5], out[6] = m30, m21, m12
    out[7] = m03 - mean_y * (3 * m02 - 2 * mean_y * m01)


_fill_byte_image_moments = _make_moment_helper(np.int16)
_fill_float_image_moments = _make_moment_helper(np.float64)


@jit_helper
def _compute_foreground_threshold(level: float, noise_std: float, low: float, high: float) -> float:
    """Return the minimum foreground contrast: beyond the noise, or halfway to the object."""
    contrast = max(high - level, level - low)
    margin = min(4 * noise_std, max(2 * noise_std, (contrast - 3 * noise_std) / 2))
    return min(max(margin, _MIN_SILHOUETTE_CONTRAST * contrast), contrast / 2)


@jit_entry_point
def _fill_silhouette_moments(
    pixels: Array,
    shapes: Array,
    is_integer: bool,
    rows: Array,
    border: Array,
    bins: Array,
    masks: Array,
    sums: Array,
    out: Array,
) -> None:
    """Write the central moments of each image's foreground mask; NaN if a level is not finite.

    ``rows`` has shape (2, width + 2) and the dtype of ``pixels``, which ``is_integer`` describes.
    ``bins`` has shape (2, _BIN_COUNT). ``masks`` holds bytes, (2, (height + 2) × (width + 2)).
    """
    end = 0
    for i in range(len(shapes)):
        height, width = shapes[i, 0], shapes[i, 1]
        end += height * width
        image = pixels[end - height * width : end].reshape(height, width)
        raw_mask = masks[0, : (height + 2) * (width + 2)].reshape(height + 2, width + 2)
        mask = masks[1, : height * width].reshape(height, width)
        low, high = _find_intensity_range(image, rows[0], rows[1])
        if not high - low < np.inf:
            out[i, 0] = np.nan
            continue
        border_length = _copy_border_pixels(image, border)
        level, noise_std, is_noisy = _estimate_background(border, border_length, low, bins)
        margin = _compute_foreground_threshold(level, noise_std, low, high)
        bounds = rows[0]
        bounds[0] = max(low, np.ceil(level - margin) if is_integer else level - margin)
        bounds[1] = min(high, level + margin)
        _threshold_image(image, bounds, raw_mask)
        for rule in range(0 if is_noisy else 1, len(_DENOISING_RULES)):
            # Without contrast, a light shape fills the image.
            center_weight, min_votes = (0, 0) if 0 < low == high else _DENOISING_RULES[rule]
            _denoise_mask(raw_mask, center_weight, min_votes, mask)
            _fill_byte_image_moments(mask, sums, out[i])
            if out[i, 0]:
                break


def _compile_gray_moments(fill_moments: Any) -> Any:
    @jit_entry_point
    def fill_gray_moments(
        pixels: Array,
        shapes: Array,
        mid_gray: float,
        scratch: Array,
        border: Array,
        sums: Array,
        out: Array,
    ) -> None:
        """Write the central moments of the levels, inverted in ``scratch`` on a light border."""
        end = 0
        for i in range(len(shapes)):
            height, width = shapes[i, 0], shapes[i, 1]
            size = height * width
            end += size
            levels = pixels[end - size : end]
            fill_moments(levels.reshape(height, width), sums, out[i])
            n, light_count = _copy_border_pixels(levels.reshape(height, width), border), 0
            light_threshold = max(mid_gray, out[i, 0] / size)
            for k in range(n):
                light_count += border[k] > light_threshold
            if 5 * light_count >= 4 * n and out[i, 0] < np.inf:
                max_level = levels[0]
                for k in range(size):
                    max_level = max(max_level, levels[k])
                for k in range(size):
                    scratch[k] = max_level - levels[k]
                fill_moments(scratch[:size].reshape(height, width), sums, out[i])

    return fill_gray_moments


_fill_byte_gray_moments = _compile_gray_moments(_fill_byte_image_moments)
_fill_float_gray_moments = _compile_gray_moments(_fill_float_image_moments)


@estimator
class HuMoments(TransformerMixin, Estimator):
    """Hu's seven moment invariants: image features invariant to translation, rotation and scale.

    The transformer is stateless, so ``transform`` needs no ``fit``. An all-black image gives zeros.

    Parameters
    ----------
    silhouette : bool, default=True
        If True, f is 1 where the image differs from its background, whether darker or lighter, and
        0 elsewhere. If False, f is the gray level, scaled to [0, 1] by the dtype, and inverted if
        the background is light.
    roots : bool, default=True
        Whether to take signed roots of order 1, 2, 2, 2, 4, 3, 4, which brings all seven
        invariants to the scale of η.
    mirror_invariant : bool, default=True
        Whether to drop the sign of h7, which alone distinguishes a shape from its mirror image.

    See Also
    --------
    read_dataset : Read a directory of labeled images.

    Notes
    -----
    The central moments of an image f are ``μ_pq = Σ (x − x̄)^p (y − ȳ)^q f(x, y)``, and the
    normalized ones are ``η_pq = μ_pq / μ_00^(1 + (p + q) / 2)``. With ``a = η30 + η12``,
    ``b = η21 + η03``, ``u = η30 − 3 η12`` and ``v = 3 η21 − η03``::

        h1 = η20 + η02
        h2 = (η20 − η02)² + 4 η11²
        h3 = u² + v²
        h4 = a² + b²
        h5 = u a (a² − 3 b²) + v b (3 a² − b²)
        h6 = (η20 − η02) (a² − b²) + 4 η11 a b
        h7 = v a (a² − 3 b²) − u b (3 a² − b²)

    References
    ----------
    M.-K. Hu, "Visual pattern recognition by moment invariants", IRE Transactions on Information
    Theory 8(2), 1962.

    Examples
    --------
    >>> import numpy as np
    >>> from separa import HuMoments
    >>> image = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0]])
    >>> features = HuMoments().transform([image, np.rot90(image)])
    >>> features[:, 0].round(5).tolist()
    [0.21875, 0.21875]
    """

    _: KW_ONLY
    silhouette: bool = parameter(True, BOOLEAN)
    roots: bool = parameter(True, BOOLEAN)
    mirror_invariant: bool = parameter(True, BOOLEAN)

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Validate the parameters. Nothing is learned.

        Parameters
        ----------
        X : ndarray of shape (n_images, height, width), or sequence of images
            Ignored.
        y : None
            Ignored.

        Returns
        -------
        self : HuMoments
            The transformer.
        """
        check_parameters(self)
        return self

    def transform(self, X: Any) -> FloatArray:
        """Compute the invariants of each image.

        Parameters
        ----------
        X : ndarray of shape (n_images, height, width), or sequence of images
            A stack, a list of images of any sizes, or the images of ``read_dataset``. Each image
            may have a last axis of color and alpha channels.

        Returns
        -------
        invariants : ndarray of shape (n_images, 7)
            h1 to h7, or their signed roots.

        Raises
        ------
        ValueError
            If an image holds NaN or infinity, or the sum of its gray levels is negative.
        """
        check_parameters(self)
        images = validate_images(X)

        def compute_block(block: slice) -> FloatArray:
            batches = _iter_packed_images(images, block)
            return np.vstack([_compute_central_moments(*pair, self.silhouette) for pair in batches])

        blocks = split_range(len(images), _choose_image_block_size(images))
        moments = np.vstack(map_threads(compute_block, blocks, title="Computing Hu moments"))
        is_valid = (moments[:, 0] >= 0) & (moments[:, 0] < np.inf)
        if not is_valid.all():
            name = format_image_name(images, np.argmin(is_valid))
            raise ValueError(
                f"{name} holds NaN or infinity, or the sum of its gray levels is negative."
            )
        invariants = compute_hu_invariants(moments)
        if self.mirror_invariant:
            invariants[:, 6] = np.abs(invariants[:, 6])
        if self.roots:
            return np.sign(invariants) * np.abs(invariants) ** (1 / _HU_ROOT_ORDERS)
        return invariants

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> LabelArray:
        """Return the names of the output features.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        names : ndarray of shape (7,)
            ``h1`` to ``h7``.
        """
        return np.array([f"h{k}" for k in range(1, 8)], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


def compute_hu_invariants(moments: FloatArray) -> FloatArray:
    """Compute h1 to h7 from rows of μ00, μ20, μ11, μ02, μ30, μ21, μ12, μ03; 0 where μ00 is 0."""
    has_mass = moments[:, :1] > 0
    scales = np.where(has_mass, moments[:, :1], 1) ** np.array([2, 2, 2, 2.5, 2.5, 2.5, 2.5])
    n20, n11, n02, n30, n21, n12, n03 = np.where(has_mass, moments[:, 1:] / scales, 0).T
    # Rotating the image by θ rotates these complex moments by 2θ, θ and 3θ.
    c20 = n20 - n02 + 2j * n11
    c21 = n30 + n12 + 1j * (n21 + n03)
    c30 = n30 - 3 * n12 + 1j * (3 * n21 - n03)
    h2, h3, h4 = (z.real**2 + z.imag**2 for z in (c20, c30, c21))
    h6, h5_h7 = (c20 * c21.conj() ** 2).real, c30 * c21.conj() ** 3
    return np.column_stack([n20 + n02, h2, h3, h4, h5_h7.real, h6, h5_h7.imag])


def _iter_packed_images(images: Any, block: slice) -> Iterator[tuple[ImageArray, IntArray]]:
    """Yield the concatenated pixels and the shapes of consecutive images of one dtype."""
    if isinstance(images, np.ndarray) and images.ndim == 3:
        stack = convert_pixel_dtype(images[block])
        yield stack.ravel(), np.full((len(stack), 2), stack.shape[1:])
    elif hasattr(images, "paths"):  # only one decoded image is in memory at a time
        # A silhouette needs contrast with its own background, whichever level that has.
        grays = (convert_to_gray(images.decode_pixels(i)) for i in range(block.start, block.stop))
        yield from ((gray.ravel(), np.array([gray.shape])) for gray in grays)
    else:
        grays = (convert_to_gray(images[i]) for i in range(block.start, block.stop))
        for _, group in groupby(grays, attrgetter("dtype")):
            batch = list(group)
            yield np.concatenate(batch, axis=None), np.array([gray.shape for gray in batch])


def _choose_image_block_size(images: Any) -> int:
    if hasattr(images, "paths"):
        return _LAZY_IMAGES_PER_BLOCK
    sample = range(0, len(images), -(-len(images) // 8))
    return _HU_BLOCK_PIXELS // max(convert_to_gray(images[i]).size for i in sample)


def _compute_central_moments(pixels: ImageArray, shapes: IntArray, silhouette: bool) -> FloatArray:
    white, (height, width) = get_white_level(pixels), shapes.max(axis=0).tolist()
    pixels = as_readonly_array(pixels.view(np.uint8) if pixels.dtype == bool else pixels)
    shapes, area = as_readonly_array(shapes, np.intp), (shapes + 2).prod(axis=1).max()
    border, sums = np.empty(2 * (height + width)), np.empty((4, width))
    out = np.empty((len(shapes), 8))
    if silhouette:
        rows, bins = np.empty((2, width + 2), pixels.dtype), np.empty((2, _BIN_COUNT))
        masks, is_integer = np.empty((2, area), np.uint8), pixels.dtype.kind == "u"
        _fill_silhouette_moments(pixels, shapes, is_integer, rows, border, bins, masks, sums, out)
        return out
    fill_moments = _fill_byte_gray_moments if pixels.dtype == np.uint8 else _fill_float_gray_moments
    fill_moments(pixels, shapes, white / 2, np.empty(area, pixels.dtype), border, sums, out)
    return out / white
