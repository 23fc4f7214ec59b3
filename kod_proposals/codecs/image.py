"""Encodes and decodes images, in memory and in files."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, ByteArray, NumericArray
from kod_proposals.core.images import MAX_IMAGE_SIDE_PX, check_image_size
from kod_proposals.errors import InputError

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
PILLOW_SUFFIXES = {".avif", ".gif", *HEIF_SUFFIXES}  # Not every build of OpenCV reads these.
MULTI_PAGE_SUFFIXES = {".apng", ".avif", ".gif", ".png", ".tif", ".tiff", ".webp"}
SINGLE_PAGE_SUFFIXES = {".bmp", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm", ".pnm", ".ppm"}
IMAGE_SUFFIXES = SINGLE_PAGE_SUFFIXES | MULTI_PAGE_SUFFIXES | PILLOW_SUFFIXES
EXIF_ORIENTATION_TAG = 274
MIN_TRANSPOSED_ORIENTATION = 5  # EXIF orientations 5 to 8 swap the width and the height.
log = logging.getLogger(__name__)


class BitDepthReducer:
    """Converts one camera's images to 8 bits for each channel.

    Cameras store 10, 12 or 14 significant bits in 16. The bit depth is estimated as the maximum over all images so
    far, so that the brightness does not flicker.
    """

    def __init__(self) -> None:
        self._bit_depth = 8

    def __call__(self, pixels: NumericArray) -> ByteArray:
        """Return the eight most significant bits of integer `pixels`. Floats are taken to range from 0 to 1."""
        if pixels.dtype == np.uint8:
            return pixels.astype(np.uint8, copy=False)
        if pixels.dtype.kind == "f":
            return (255 * np.nan_to_num(pixels).clip(0, 1)).astype(np.uint8)
        used_bit_count = int(pixels.max()).bit_length()
        self._bit_depth = max(self._bit_depth, used_bit_count + used_bit_count % 2)
        return np.right_shift(pixels, self._bit_depth - 8).astype(np.uint8)


def try_decode_image(data: ByteArray, flags: int) -> NumericArray | None:
    """Decode `data` with the `cv2.IMREAD_*` flags, or return None if it is unreadable."""
    try:
        return cv2.imdecode(data, flags)
    except cv2.error:  # OpenCV raises for empty and oversized images, and returns None for other errors.
        return None


def decode_native_image(data: ByteArray, source: object) -> NumericArray:
    """Decode `data` as upright grey (H, W) or BGR (H, W, 3), at its stored bit depth. Errors name `source`."""
    image = try_decode_image(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if image is None:
        raise _make_unreadable_error(source)
    return image


def to_bgr(pixels: ByteArray) -> BgrImage:
    """Expand a grey image to three channels. A BGR image is returned as it is."""
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def decode_image(data: ByteArray, source: object, reduce_bit_depth: BitDepthReducer | None = None) -> BgrImage:
    """Decode `data` as upright 8-bit BGR. Errors name `source`."""
    reduce_bit_depth = reduce_bit_depth or BitDepthReducer()
    return to_bgr(reduce_bit_depth(decode_native_image(data, source)))


def encode_image(image: NumericArray, suffix: str) -> bytes:
    """Encode a grey or BGR image in the format of a file `suffix`, such as ".png"."""
    _, data = cv2.imencode(suffix, image)
    return data.tobytes()


def read_image(path: Path) -> BgrImage:
    """Read the first page of an image file, and warn if there are more."""
    pages = read_image_pages(path, BitDepthReducer())
    image = next(pages)
    if next(pages, None) is not None:
        log.warning("%s has several pages, of which only the first is used", path)
    return image


def read_image_pages(path: Path, reduce_bit_depth: BitDepthReducer) -> Iterator[BgrImage]:
    """Iterate over the images in a file: usually one, but several in an animation or a multi-page TIFF."""
    suffix = path.suffix.lower()
    if suffix in PILLOW_SUFFIXES or (suffix in MULTI_PAGE_SUFFIXES and read_header_field(path, "is_animated")):
        return _read_pages_with_pillow(path, reduce_bit_depth)
    return iter([decode_image(np.fromfile(path, np.uint8), path, reduce_bit_depth)])


@contextmanager
def open_with_pillow(path: Path) -> Iterator[Any]:
    """Open `path` as a Pillow image, which reads only the header. Decoding errors are raised as `InputError`."""
    from PIL import Image

    if path.suffix.lower() in HEIF_SUFFIXES:
        from pillow_heif import register_heif_opener

        register_heif_opener()
    warnings.filterwarnings("ignore", module="PIL")  # `InputError` reports a bad file.
    with path.open("rb") as file:
        try:
            with Image.open(file) as image:
                yield image
        except InputError:
            raise
        except Exception as error:  # Each of Pillow's decoders has its own exception types.
            raise _make_unreadable_error(path) from error


def read_upright_size(path: Path) -> tuple[int, int]:
    """Read the width and height from the header, with the EXIF orientation applied."""
    with open_with_pillow(path) as image:
        is_transposed = image.getexif().get(EXIF_ORIENTATION_TAG, 1) >= MIN_TRANSPOSED_ORIENTATION
        return (image.height, image.width) if is_transposed else (image.width, image.height)


def read_header_field(path: Path, field_name: str) -> object:
    """Return an attribute of the Pillow image, or None if it is missing or the file is unreadable."""
    try:
        with open_with_pillow(path) as image:
            return getattr(image, field_name, None)
    except (InputError, OSError):
        return None


def _read_pages_with_pillow(path: Path, reduce_bit_depth: BitDepthReducer) -> Iterator[BgrImage]:
    from PIL import ImageOps

    with open_with_pillow(path) as image:
        # A HEIF file opens at its primary image. Its other images are previews or depth.
        is_multi_page = path.suffix.lower() in MULTI_PAGE_SUFFIXES
        page_indices = itertools.count(image.tell()) if is_multi_page else [image.tell()]
        for page_index in page_indices:
            try:
                image.seek(page_index)
            except EOFError:
                return
            check_image_size(image.width, image.height, path)
            page = ImageOps.exif_transpose(image)
            if page.mode.startswith(("I", "F")):  # Grey with more than 8 bits, as integers or floats.
                yield to_bgr(reduce_bit_depth(np.asarray(page)))
            else:
                yield cv2.cvtColor(np.asarray(page.convert("RGB")), cv2.COLOR_RGB2BGR)


def _make_unreadable_error(source: object) -> InputError:
    return InputError(f"{source} is not a readable image of at most {MAX_IMAGE_SIDE_PX} pixels a side")
