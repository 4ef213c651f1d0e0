"""Validation of images, and their conversion to gray levels."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from separa._runtime.threads import get_thread_count, map_threads

ImageArray = NDArray[Any]

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_IMAGE_SAMPLE_SIZE = 33
_MIN_BACKGROUND_CONTRAST = 1 / 6
_PIXEL_DTYPES = {np.dtype(name) for name in ("uint8", "uint16", "float32", "float64", "bool")}


def validate_images(X: Any) -> Any:
    """Return X as a sequence of images: a stack, a list, or the reader's lazy images."""
    images = np.asarray(X) if hasattr(X, "__array__") else X
    if not hasattr(images, "__getitem__"):
        images = list(images)
    if isinstance(images, np.ndarray) and images.dtype != object and images.ndim not in (3, 4):
        raise ValueError(
            "Expected a list of images, or a stack of shape (n_images, height, width); got shape "
            f"{images.shape}. Put a single image in a list, and reshape rows of pixels."
        )
    shape: tuple[int, ...] = getattr(images, "shape", ())
    if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) >= 32:
        raise ValueError(
            f"An array of shape {shape} looks like one color image: put it in a list. If it is "
            f"{shape[0]} images, each {shape[2]} pixels wide, pass list(X)."
        )
    if len(images) == 0:
        raise ValueError("X holds no images; expected at least one.")
    return images


def get_image(images: Any, index: int) -> Any:
    """Return one image of a validated sequence, with its alpha channel if it has one."""
    return images.decode_pixels(index) if hasattr(images, "paths") else images[index]


def sample_images(images: Any) -> Iterator[ImageArray]:
    """Yield evenly spaced images as arrays, decoding one for each thread at a time."""
    indices = np.unique(np.linspace(0, len(images) - 1, _IMAGE_SAMPLE_SIZE).astype(int)).tolist()
    for batch in batched(indices, get_thread_count(), strict=False):
        yield from map_threads(lambda i: _convert_to_image_array(get_image(images, i)), batch)


def convert_to_gray(image: Any, background: float | None = None) -> ImageArray:
    """Return gray levels of shape (height, width), from gray or RGB, with or without alpha.

    ``background`` fills transparent pixels, from 0 for black to 1 for white. By default it is
    black, or white if this image's object is dark.
    """
    levels = _convert_to_image_array(image)
    if levels.ndim == 2:
        return levels
    gray = _compute_luma(levels)
    if has_alpha(levels):
        opacity = _compute_opacity(levels)
        if background is None:
            object_level = _compute_object_level(levels)
            background = float(object_level is not None and object_level < _MIN_BACKGROUND_CONTRAST)
        gray = gray * opacity + background * get_white_level(levels) * (1 - opacity)
    return (gray if levels.dtype.kind == "f" else np.rint(gray)).astype(levels.dtype)


def has_alpha(levels: ImageArray) -> bool:
    """Return whether the image has an alpha channel."""
    return levels.ndim == 3 and levels.shape[2] % 2 == 0


def choose_background(images: Iterable[ImageArray]) -> float:
    """Return one background level for a set of images, from 0 for black to 1 for white.

    It is black, or white if the opaque images have white borders. If that would hide the object
    of a transparent image, it is the level farthest from every object's.
    """
    object_levels, white_border_votes = [], 0
    for levels in images:
        if has_alpha(levels) and _compute_opacity(levels).min() < 1:
            if (object_level := _compute_object_level(levels)) is not None:
                object_levels.append(object_level)
        else:
            border = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
            level = np.median(convert_to_gray(border[None])) / get_white_level(levels)
            white_border_votes += 1 if 1 - _MIN_BACKGROUND_CONTRAST < level <= 1 else -1
    preferred = float(white_border_votes > 0)
    if all(abs(level - preferred) >= _MIN_BACKGROUND_CONTRAST for level in object_levels):
        return preferred
    candidates = np.linspace(0, 1, 9)
    return float(candidates[np.abs(candidates[:, None] - object_levels).min(axis=1).argmax()])


def convert_pixel_dtype(levels: ImageArray) -> ImageArray:
    """Convert the levels to one of the dtypes that the loops are compiled for."""
    if levels.dtype in _PIXEL_DTYPES:
        return levels
    if levels.dtype.kind not in "biuf":
        raise ValueError(f"An image must hold real numbers; got {levels.dtype}.")
    native = levels.dtype.newbyteorder("=")
    return levels.astype(native if native in _PIXEL_DTYPES else np.float64)


def format_image_name(images: Any, index: Any) -> str:
    """Return the image's path, or else its index, for a message."""
    return repr(images.paths[index]) if hasattr(images, "paths") else f"Image {index}"


def get_white_level(image: ImageArray) -> float:
    """Return the level of white: the maximum of an unsigned dtype, and otherwise 1."""
    return float(np.iinfo(image.dtype).max) if image.dtype.kind == "u" else 1.0


def _convert_to_image_array(image: Any) -> ImageArray:
    """Return an array of shape (height, width), or (height, width, 2 to 4 channels)."""
    if type(image) is np.ndarray and image.ndim == 2 and image.size:
        return convert_pixel_dtype(image)
    if getattr(image, "mode", None) in ("P", "PA", "CMYK"):  # a Pillow image
        image = image.convert("RGBA")
    levels = np.asarray(image)
    channel_count = levels.shape[2] if levels.ndim == 3 else 1
    if levels.ndim not in (2, 3) or channel_count > 4 or not levels.size:
        raise ValueError(
            "An image must have shape (height, width), or (height, width, channels) with "
            f"up to four channels; got shape {levels.shape}."
        )
    return convert_pixel_dtype(levels.reshape(levels.shape[:2]) if channel_count == 1 else levels)


def _compute_luma(levels: ImageArray) -> ImageArray:
    is_color = levels.shape[2] > 2
    return levels[..., :3] @ _LUMA_WEIGHTS if is_color else levels[..., 0].astype(np.float32)


def _compute_opacity(levels: ImageArray) -> ImageArray:
    alpha = levels[..., -1]
    return alpha.astype(np.float32) / max(get_white_level(levels), alpha.max())


def _compute_object_level(levels: ImageArray) -> float | None:
    """Return the median level of the opaque pixels as a fraction of white, or None without any."""
    visible = _compute_luma(levels)[_compute_opacity(levels) > 0.5]
    return float(np.median(visible)) / get_white_level(levels) if visible.size else None
