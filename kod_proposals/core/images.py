"""Image size limits, resizing, and the scale factors between an image and a resized copy."""

from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from kod_proposals.core.array_types import AffineMatrix, BgrImage, ByteArray, FloatArray, Matrix3
from kod_proposals.errors import InputError

WORKING_SIDE_PX = 640  # The maximum long side of the copy that the stages work on.
MIN_IMAGE_SIDE_PX = 16
MAX_IMAGE_SIDE_PX = 16384
THUMBNAIL_STRIDE_PX = 8  # The side of a thumbnail's pixel, at the working resolution.

ImageT = TypeVar("ImageT", ByteArray, FloatArray)


def check_image(image: NDArray[np.generic], name: object = "the image") -> None:
    """Raise InputError unless `image` is (H, W, 3) uint8 and within the size limits. The message starts with `name`."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise InputError(f"{name} must be 8-bit BGR, not {image.dtype} of shape {image.shape}")
    check_image_size(image.shape[1], image.shape[0], name)


def check_image_size(width: int, height: int, name: object) -> None:
    """Raise InputError unless `width` and `height` are within the size limits. The message starts with `name`."""
    if min(height, width) < MIN_IMAGE_SIDE_PX or max(height, width) > MAX_IMAGE_SIDE_PX:
        raise InputError(
            f"{name} is {width}x{height}, outside the limits of {MIN_IMAGE_SIDE_PX} to {MAX_IMAGE_SIDE_PX} "
            "pixels per side"
        )


def resize_to_working_resolution(image: BgrImage) -> BgrImage:
    """Downscale `image` to a long side of WORKING_SIDE_PX. A contiguous image that is no larger is returned itself."""
    check_image(image)
    height, width = image.shape[:2]
    scale = WORKING_SIDE_PX / max(height, width)
    if scale >= 1:
        return np.ascontiguousarray(image)
    working_width = max(MIN_IMAGE_SIDE_PX, round(width * scale))
    working_height = max(MIN_IMAGE_SIDE_PX, round(height * scale))
    if scale < 0.5:
        # Area interpolation is slow at a non-integer ratio, and fast at a ratio of 2.
        image = cv2.resize(image, (2 * working_width, 2 * working_height))
    interpolation = cv2.INTER_AREA if scale <= 0.5 else cv2.INTER_LINEAR
    return cv2.resize(image, (working_width, working_height), interpolation=interpolation)


def halve_image(image: ImageT) -> ImageT:
    """Downscale a grey or colour image to half its width and height, rounded up."""
    height, width = image.shape[:2]
    return cv2.resize(image, ((width + 1) // 2, (height + 1) // 2), interpolation=cv2.INTER_AREA)


def make_thumbnail(image: ByteArray) -> ByteArray:
    """Downscale a grey or colour image by THUMBNAIL_STRIDE_PX. Three halvings are faster than one resize."""
    return halve_image(halve_image(halve_image(image)))


def compute_box_scale(source: NDArray[np.generic], target: NDArray[np.generic]) -> FloatArray:
    """Return the factors (4,) that map a box from the image `source` to its resized copy `target`."""
    return np.tile(np.divide(target.shape[1::-1], source.shape[1::-1]), 2)


def rescale_motion(motion: Matrix3, box_scale: FloatArray) -> AffineMatrix:
    """Express an image's affine `motion` in the pixels of a resized copy, with `box_scale` from `compute_box_scale`."""
    scale = box_scale[:2]
    return (np.diag([*scale, 1]) @ motion @ np.diag([*(1 / scale), 1]))[:2]
