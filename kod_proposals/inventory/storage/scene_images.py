"""The images of surveys and changes. A JPEG comment segment records the person check."""

import cv2
import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.observation.views import REDACTION_GREY_LEVEL

KEY_FRAME_JPEG_QUALITY = 70
CHANGE_JPEG_QUALITY = 95
_CHECKED_COMMENT = b"kod: checked for people"
_CHECKED_SEGMENT = b"\xff\xfe" + (2 + len(_CHECKED_COMMENT)).to_bytes(2, "big") + _CHECKED_COMMENT


def encode_scene_image(image: Array, quality: int, is_checked: bool) -> bytes:
    """Encode the (H, W, 3) BGR `image`."""
    jpeg = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))[1].tobytes()
    return mark_checked(jpeg) if is_checked else jpeg


def mark_checked(jpeg: bytes) -> bytes:
    """Return `jpeg` with the comment segment, and with the same pixels."""
    offset = _find_first_segment_end(jpeg)
    return jpeg[:offset] + _CHECKED_SEGMENT + jpeg[offset:]


def is_marked_checked(jpeg: bytes) -> bool:
    return jpeg.startswith(_CHECKED_SEGMENT, _find_first_segment_end(jpeg))


def erase_redacted_depth(depth: Array, image: Array) -> None:
    """Set `depth` to 0 in place where the BGR `image` is redacted, since it would keep a person's outline."""
    rows, columns = ((np.arange(side) + 0.5) / side for side in depth.shape)
    cells = image[(rows * image.shape[0]).astype(int)[:, None], (columns * image.shape[1]).astype(int)]
    depth[(cells == REDACTION_GREY_LEVEL).all(2)] = 0


def _find_first_segment_end(jpeg: bytes) -> int:
    """JFIF requires its header segment to come first. Bytes 4 and 5 hold that segment's length."""
    return 4 + int.from_bytes(jpeg[4:6], "big")
