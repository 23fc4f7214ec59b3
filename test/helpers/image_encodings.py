"""Converts a BGR image to every ROS image encoding, independently of the decoder under test."""

import cv2
import numpy as np

BAYER_PATTERNS = ("rggb", "bggr", "gbrg", "grbg")
ENCODING_NAMES = [
    *("bgr8", "rgb8", "bgra8", "rgba8", "mono8", "mono16", "rgb16", "yuv422", "yuv422_yuy2", "nv12", "nv21"),
    *(f"bayer_{pattern}8" for pattern in BAYER_PATTERNS),
    "bayer_rggb16",
]


def _encode_yuv(image, encoding):
    height, width = image.shape[:2]
    planar = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
    luma = planar[:height]
    chroma_planes = planar[height:].reshape(2, height // 2, width // 2)
    if encoding == "nv21":
        chroma_planes = chroma_planes[::-1]
    chroma = np.dstack(chroma_planes).reshape(height // 2, width)
    if encoding.startswith("nv"):
        return np.vstack([luma, chroma])
    chroma = chroma.repeat(2, 0)
    return np.dstack([chroma, luma] if encoding == "yuv422" else [luma, chroma])


def _encode_pixels(image, encoding):
    """Return the 8-bit samples of `encoding`, with one image row in each row."""
    if encoding.startswith("bayer"):
        mosaic = np.empty(image.shape[:2], np.uint8)
        for (y, x), colour in zip(np.ndindex(2, 2), encoding[6:10], strict=True):
            mosaic[y::2, x::2] = image[y::2, x::2, "bgr".index(colour)]
        return mosaic
    if encoding.startswith(("yuv", "nv")):
        return _encode_yuv(image, encoding)
    if encoding.startswith("mono"):
        return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    channels = np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])
    return channels[..., ["bgra".index(letter) for letter in encoding.rstrip("168")]]


def make_image_fields(image, encoding, padding=0, big_endian=False):
    """Return the fields of a sensor_msgs/Image without its header. Each row ends with `padding` extra bytes."""
    rows = _encode_pixels(image, encoding)
    if encoding.endswith("16"):
        rows = (rows.astype(np.uint16) << 8 | 0x55).astype(">u2" if big_endian else "<u2")
    rows = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=99)
    shape = {"height": image.shape[0], "width": image.shape[1], "step": rows.shape[1]}
    return shape | {"encoding": encoding, "is_bigendian": int(big_endian), "data": rows.ravel()}
