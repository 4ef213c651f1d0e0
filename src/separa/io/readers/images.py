"""`Images`, a lazy sequence of the images in a directory or zip archive, and their decoding.

The intensity scale of a decoded image depends on the file's header, never on its pixel values.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray
lazy from PIL import Image, ImageOps, UnidentifiedImageError

from separa._runtime.memory import check_memory_available
from separa._runtime.text import format_count, format_quoted_list
from separa.io.limits import MAX_IMAGE_PIXELS, MAX_MEMBER_BYTES, check_limit
lazy from separa.images.gray import choose_background, convert_to_gray, has_alpha, sample_images

_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "GIF", "WEBP")
_MAX_UINT16_LEVEL = 2**16 - 1
_IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".pgm", ".pbm", ".ppm", ".pnm"),
    *(".tif", ".tiff", ".gif", ".webp"),
)
_UNSUPPORTED_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".dng", ".cr2", ".nef", ".dcm", ".jp2")
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir")
# TIFF tags, and their values.
_TIFF_PHOTOMETRIC_TAG, _TIFF_WHITE_IS_ZERO = 262, 0
_TIFF_PLANAR_CONFIG_TAG, _TIFF_SEPARATE_PLANES = 284, 2
_TIFF_SAMPLE_FORMAT_TAG, _TIFF_SIGNED_INTEGER = 339, 2


def is_image_name(name: str) -> bool:
    """Return whether ``name`` has the extension of a supported image format."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_hidden_path(path: str) -> bool:
    """Return whether a component of ``path`` is a dotfile or a system directory."""
    return any(part[0] == "." or part in _SYSTEM_DIRECTORIES for part in PurePosixPath(path).parts)


def _check_image_formats(names: list[str], paths: set[str]) -> None:
    """Raise for an image in an unsupported format, such as HEIC, without a readable copy.

    Skipping it would lose a sample.
    """
    stems = {path.rpartition(".")[0] for path in paths}
    unread = [name for name in names if name.lower().endswith(_UNSUPPORTED_IMAGE_SUFFIXES)]
    if lost := [n for n in unread if n.rpartition(".")[0] not in stems and not is_hidden_path(n)]:
        raise ValueError(
            f"Found {format_count(len(lost), 'image')} in an unsupported format: "
            f"{format_quoted_list(sorted(lost), 3)}. Export each as JPEG or PNG, or remove it."
        )


class Images(Sequence):
    """A sequence of images that stay on disk until they are accessed.

    An integer index decodes one image to a grayscale array of shape (height, width). A slice, an
    index array or a mask returns another `Images` and decodes nothing.

    Attributes
    ----------
    paths : list of str
        The images' paths, relative to the directory or archive.
    non_image_paths : list of str
        The paths of the other files there.
    attrs : dict
        Metadata of the set, such as its groups. Subsets share it.

    See Also
    --------
    read_dataset : Read a directory or archive of images with their labels.
    """

    def __init__(
        self, store: _ImageStore, paths: list[str], others: list[str], parent: Images | None = None
    ) -> None:
        self.paths, self.non_image_paths = paths, others
        self._store, self._superset = store, parent
        self.attrs: dict[str, Any] = {} if parent is None else parent.attrs

    @classmethod
    def from_path(cls, path: Path) -> Images:
        """Open all images under a directory in sorted order, or a single image file."""
        if path.is_file():
            return cls(_DirectoryImageStore(path.absolute().parent), [path.name], [])
        return cls._from_store(_DirectoryImageStore(path.absolute()), list(_walk_directory(path)))

    @classmethod
    def from_files(cls, paths: Sequence[str]) -> Images:
        """Open image files, keeping the order and the spelling of ``paths``."""
        for path in paths:
            if not is_image_name(path) or Path(path).is_dir():
                hint = "Pass one table, directory or zip, or only images."
                raise ValueError(f"{path!r} is not an image file. {hint}")
        return cls(_DirectoryImageStore(Path.cwd()), list(paths), [])

    @classmethod
    def from_zip(cls, file: Path | IO[bytes], encoding: str) -> Images:
        """Open the images in a zip archive whose member names have this ``encoding``."""
        store = _ZipImageStore(file.absolute() if isinstance(file, Path) else file, encoding)
        return cls._from_store(store, [name for name in store.members if name[-1:] != "/"])

    @classmethod
    def _from_store(cls, store: _ImageStore, names: list[str]) -> Images:
        paths = {name for name in names if is_image_name(name) and not is_hidden_path(name)}
        _check_image_formats(names, paths)
        if not paths:
            raise ValueError(
                "The directory holds no images (PNG, JPEG, BMP, PGM or TIFF). "
                "For a table, pass the file itself."
            )
        return cls(store, sorted(paths), sorted(set(names) - paths))

    @property
    def shape(self) -> tuple[int]:
        """The tuple ``(n_images,)``. With it, scikit-learn indexes the images without decoding."""
        return (len(self.paths),)

    @property
    def root(self) -> Path:
        """The directory or archive that ``paths`` are relative to."""
        return self._store.root

    @cached_property
    def _background_level(self) -> float:
        """The level that fills transparent pixels, which every subset shares."""
        if self._superset is not None:
            return self._superset._background_level
        return choose_background(sample_images(self))

    def open_file(self, path: str) -> IO[bytes]:
        """Open one of ``paths`` or ``non_image_paths``."""
        return self._store.open_file(path)

    def decode_pixels(self, index: int | np.integer) -> NDArray[Any]:
        """Return an image's pixels before transparency is filled."""
        with self.open_file(self.paths[index]) as file:
            return decode_image(file, self.paths[index])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            pixels = self.decode_pixels(index)
            return convert_to_gray(pixels, self._background_level if has_alpha(pixels) else None)
        paths = [self.paths[i] for i in np.arange(len(self))[index]]
        return Images(self._store, paths, [], self._superset or self)

    def __repr__(self) -> str:
        return f"<{len(self)} images>"


class _DirectoryImageStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def open_file(self, path: str) -> IO[bytes]:
        return (self.root / path).open("rb")


class _ZipImageStore:
    def __init__(self, file: Path | IO[bytes], encoding: Any) -> None:
        self.file, self.encoding, self.lock = file, encoding, threading.Lock()
        self.root = file if isinstance(file, Path) else Path("images")
        self.archive = ZipFile(file, metadata_encoding=encoding)
        # PowerShell writes backslashes.
        self.members = {m.filename.replace("\\", "/"): m for m in self.archive.infolist()}

    def __reduce__(self) -> tuple:
        return _ZipImageStore, (self.file, self.encoding)

    def open_file(self, path: str) -> IO[bytes]:
        size = self.members[path].file_size
        check_limit(size, MAX_MEMBER_BYTES, f"The size of {path!r}", "Extract the archive.")
        try:
            with self.lock, self.archive.open(self.members[path]) as member:
                return BytesIO(member.read(size))
        except Exception as error:  # each compression method has its own exception types
            raise ValueError(f"{path!r} cannot be extracted: {error}") from error


type _ImageStore = _DirectoryImageStore | _ZipImageStore


def _walk_directory(root: Path) -> Iterator[str]:
    """Yield the relative paths of the files under ``root``, following links but not cycles."""

    def raise_error(error: OSError) -> None:
        raise error

    for directory_name, children, files in os.walk(root, onerror=raise_error, followlinks=True):
        directory = Path(directory_name)
        resolved = directory.resolve()
        visible = [child for child in children if not is_hidden_path(child)]
        children[:] = [c for c in visible if not resolved.is_relative_to((directory / c).resolve())]
        relative = directory.relative_to(root)
        yield from ((relative / name).as_posix() for name in files)


def decode_image(file: IO[bytes], path: str) -> NDArray[Any]:
    """Return the upright pixels at the file's bit depth. Alpha, if any, is the last channel."""
    try:
        image = Image.open(file, formats=_PILLOW_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        is_16_bit_color = _is_16_bit_color(image)
        byte_count = (40 if is_16_bit_color else 8) * image.width * image.height
        check_memory_available(byte_count, f"Decoding {path!r}", "Scale it down.")
        if _has_multiple_frames(image):
            raise ValueError("it has several pages or frames, and each needs a file of its own")
        if is_16_bit_color:
            return _apply_color_key(_decode_16_bit_color(image, file), image)
        return _decode_gray_image(image)
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"{path!r} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise ValueError(f"{path!r} cannot be read: {cause}. Replace or remove it.") from error


def _decode_gray_image(image: Any) -> NDArray[Any]:
    tags = getattr(image, "tag_v2", {})
    is_signed = _TIFF_SIGNED_INTEGER in tags.get(_TIFF_SAMPLE_FORMAT_TAG, ())
    is_inverted = tags.get(_TIFF_PHOTOMETRIC_TAG) == _TIFF_WHITE_IS_ZERO
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        return 1 - np.asarray(image) if is_inverted else np.asarray(image)
    if image.mode == "I" and image.format == "TIFF":
        # One count has the same value as in an unsigned 16-bit file.
        return np.asarray(image).view(np.int32 if is_signed else np.uint32) / _MAX_UINT16_LEVEL
    if image.mode.startswith("I"):
        # Pillow inverts WhiteIsZero only up to 8 bits.
        levels = np.asarray(image).astype(np.uint16)
        return ~levels if is_inverted else _apply_color_key(levels, image)
    if is_signed:
        return np.asarray(image).view(np.int8) / 255
    mode = "LA" if image.has_transparency_data else "L"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _is_16_bit_color(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA", "CMYK") or image.format not in ("PNG", "TIFF", "PPM"):
        return False
    return any(
        ";16" in _get_raw_mode(tile) or (tile.codec_name == "ppm" and tile.args[1] > 255)
        for tile in image.tile[:1]
    )


def _decode_16_bit_color(image: Any, file: IO[bytes]) -> NDArray[np.uint16]:
    """Decode twice, as Pillow keeps only the high byte: the other byte order gives the low one."""
    tile = image.tile[0]
    raw_mode = _get_raw_mode(tile)
    if tile.codec_name == "ppm":
        file.seek(tile.offset)
        levels = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        scaled = np.rint(levels * np.float32(_MAX_UINT16_LEVEL / tile.args[1]))
        return scaled.astype(np.uint16).reshape(image.height, image.width, 3)
    if raw_mode == "LA;16B":
        return _decode_with_raw_modes(file, ["RGBA"]).view(">u2").astype(np.uint16)
    is_libtiff = tile.codec_name == "libtiff"
    if is_libtiff and image.tag_v2.get(_TIFF_PLANAR_CONFIG_TAG) == _TIFF_SEPARATE_PLANES:
        raise ValueError(
            "16-bit color in compressed separate planes is not supported; "
            "save it uncompressed or interleaved"
        )
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and not np.little_endian)
    # "RGBa" would divide each byte by alpha separately.
    prefixes = [_get_raw_mode(tile)[:-1].replace("a", "A") for tile in image.tile]
    high, low = (
        _decode_with_raw_modes(file, [prefix + byte_order for prefix in prefixes])
        for byte_order in ("BL" if is_big_endian else "LB")
    )
    channels: NDArray[Any] = high.astype(np.uint16) << 8 | low
    if image.mode == "CMYK":
        brightness = ~channels[..., 3:] / np.float32(_MAX_UINT16_LEVEL)
        return np.rint(~channels[..., :3] * brightness).astype(np.uint16)
    if "a" in raw_mode:
        opacity = np.maximum(channels[..., 3:], 1) / np.float32(_MAX_UINT16_LEVEL)
        channels[..., :3] = np.minimum(np.rint(channels[..., :3] / opacity), _MAX_UINT16_LEVEL)
    return channels


def _decode_with_raw_modes(file: IO[bytes], raw_modes: list[str]) -> NDArray[np.uint8]:
    """Decode the file again, with one of ``raw_modes`` for each tile."""
    image: Any = Image.open(file, formats=_PILLOW_FORMATS)
    image.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
        for tile, mode in zip(image.tile, raw_modes, strict=True)
    ]
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _get_raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _apply_color_key(levels: NDArray[np.uint16], image: Any) -> NDArray[np.uint16]:
    """Add an alpha channel if a PNG declares one color transparent."""
    if (key := image.info.get("transparency")) is None:
        return levels
    is_opaque = (np.atleast_3d(levels) != key).any(axis=2)
    return np.dstack([levels, is_opaque * np.uint16(_MAX_UINT16_LEVEL)])


def _has_multiple_frames(image: Any) -> bool:
    """Return whether there is a second frame that is neither a preview nor a depth map."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    area = image.width * image.height
    image.seek(1)
    is_preview = image.width * image.height <= area / 3
    image.seek(0)
    return not is_preview
