"""Views: a candidate in one key frame, with its crop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kod_proposals.codecs.image import decode_image, encode_image
from kod_proposals.core.array_types import BgrImage, Box, FloatArray, GreyImage, Mask
from kod_proposals.core.boxes import expand_boxes
from kod_proposals.geometry import CameraFrameLocation
from kod_proposals.masks import to_region

ScalarT = TypeVar("ScalarT", bound=np.generic)

REDACTION_GREY_LEVEL = 128  # Replaces the pixels that must not be shown.


@dataclass
class View:
    """A candidate in one key frame. Boxes are x, y, width and height in that frame's pixels."""

    frame: int  # The frame number.
    stamp: int  # In nanoseconds.
    camera: str
    box: list[float]
    crop_box: list[int]  # `box` with the crop's margin.
    frame_side_px: int  # The frame's long side.
    mask: Mask  # Stretched over `box`.
    quality: float
    camera_location: CameraFrameLocation
    appearance: FloatArray  # (APPEARANCE_DIM,)
    is_redacted: bool  # Whether the crop has had its person check.
    image: BgrImage | bytes = field(repr=False)  # The crop. Most views are soon replaced, so it is encoded lazily.
    key: int = 0  # Its id in the store.
    redactor: Callable[["View"], bool] | None = None  # The person check, which runs on the first use of the crop.

    def ensure_redacted(self) -> bool:
        """Run the person check if it is pending. Return whether this call has redacted most of the object."""
        if self.redactor is None or self.is_redacted:
            return False
        return bool(self.redactor(self))

    @property
    def jpeg(self) -> bytes:
        """The crop as a JPEG file, after any pending person check."""
        self.ensure_redacted()
        if not isinstance(self.image, bytes):
            self.image = encode_image(self.image, ".jpg")
        return self.image

    def decode_pixels(self) -> BgrImage:
        """Return the pixels of `jpeg`."""
        return self._decode_jpeg(self.jpeg)

    def decode_unredacted_pixels(self) -> BgrImage:
        """Return the crop's pixels without running a pending person check."""
        return self._decode_jpeg(self.image) if isinstance(self.image, bytes) else self.image

    def rasterise_mask(self) -> GreyImage:
        """Return the object's mask as 0 and 255, at the size of the crop."""
        x, y, width, height = self.crop_box
        return to_region(self.mask, np.array(self.box), (x, y, width, height))

    def _decode_jpeg(self, jpeg: bytes) -> BgrImage:
        return decode_image(np.frombuffer(jpeg, np.uint8), f"the crop of view {self.key}")


def compute_crop_box(box: Box, margin: float, image_shape: tuple[int, ...]) -> list[int]:
    """Return the integer box, of at least one pixel, that covers `box` and its fractional `margin` within the image."""
    x, y, width, height = expand_boxes(box, margin).tolist()
    image_height, image_width = image_shape[:2]
    left = min(max(int(x), 0), image_width - 1)
    top = min(max(int(y), 0), image_height - 1)
    right = min(max(math.ceil(x + width), left + 1), image_width)
    bottom = min(max(math.ceil(y + height), top + 1), image_height)
    return [left, top, right - left, bottom - top]


def crop_image(image: NDArray[ScalarT], crop_box: list[int]) -> NDArray[ScalarT]:
    """Return the part of `image` in `crop_box` (x, y, width, height), without copying."""
    x, y, width, height = crop_box
    return image[y : y + height, x : x + width]
