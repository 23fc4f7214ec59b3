"""Decodes raw and compressed depth image messages, without rclpy."""

import re
from typing import Any

import cv2
import numpy as np

from kod_proposals.codecs.image import try_decode_image
from kod_proposals.codecs.ros_image import decompress_zstd_message, get_encoding, make_size_mismatch_error
from kod_proposals.core.array_types import ByteArray, DepthImage
from kod_proposals.core.images import MAX_IMAGE_SIDE_PX
from kod_proposals.errors import InputError

DEPTH_DTYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4", "64FC1": "f8"}
DEPTH_SYNC_TOLERANCE_NS = 50_000_000  # Maximum offset between a colour frame and its depth image.

# Float depth is taken to be in millimetres if nearly all of its valid samples are implausible as metres.
MAX_PLAUSIBLE_DEPTH_M = 100
MILLIMETRE_FRACTION_THRESHOLD = 0.98
UNIT_SAMPLE_STRIDE_PX = 8

# A compressedDepth header has a format code, and the two float32 parameters that quantise inverse depth.
COMPRESSED_DEPTH_HEADER_BYTES = 12
QUANTISATION_FIELD = slice(4, COMPRESSED_DEPTH_HEADER_BYTES)


def is_depth_message(message: Any) -> bool:
    """Return whether an image message has a depth encoding. A JPEG is not depth, because it has only 8 bits."""
    format_name = getattr(message, "format", "")
    if "compressedDepth" in format_name:
        return True
    return get_encoding(message) in DEPTH_DTYPES and not re.search("jpe?g", format_name)


def is_depth_aligned(depth_frame_id: str, colour_frame_id: str) -> bool:
    """Return whether depth is in the colour image's coordinate frame. An empty frame id matches any other."""
    return not depth_frame_id or not colour_frame_id or depth_frame_id.lstrip("/") == colour_frame_id.lstrip("/")


def decode_depth_message(message: Any) -> DepthImage:
    """Decode an Image or a CompressedImage as uint16 millimetres or float32 metres."""
    message = decompress_zstd_message(message)
    depth = _decode_compressed_depth(message) if hasattr(message, "format") else _decode_raw_depth(message)
    if depth.dtype.kind == "u":
        return depth
    is_in_millimetres = _is_in_millimetres(depth)
    with np.errstate(all="ignore"):
        depth_m = depth / 1000 if is_in_millimetres else depth
        return depth_m.astype(np.float32, copy=False)


def _is_in_millimetres(depth: DepthImage) -> bool:
    samples = depth[::UNIT_SAMPLE_STRIDE_PX, ::UNIT_SAMPLE_STRIDE_PX]
    valid_samples = samples[np.isfinite(samples) & (samples > 0)]
    implausible_count = np.count_nonzero(valid_samples > MAX_PLAUSIBLE_DEPTH_M)
    return bool(implausible_count > MILLIMETRE_FRACTION_THRESHOLD * len(valid_samples))


def _decode_compressed_depth(message: Any) -> DepthImage:
    data = np.frombuffer(message.data, np.uint8)
    has_header = "compressedDepth" in message.format
    payload = data[COMPRESSED_DEPTH_HEADER_BYTES:] if has_header else data
    if has_header and "rvl" in message.format:
        depth = _try_decode_rvl_payload(payload)
    else:
        depth = try_decode_image(payload, cv2.IMREAD_ANYDEPTH)
    if depth is None or depth.dtype not in (np.uint16, np.float32):
        raise InputError(f"a message of format '{message.format}' is damaged, or has too few bits to be depth")
    if not has_header or "32FC1" not in message.format:
        return depth
    scale, offset = data[QUANTISATION_FIELD].copy().view("<f4")
    with np.errstate(all="ignore"):
        return np.where(depth > 0, scale / (depth - offset), 0)


def _try_decode_rvl_payload(payload: ByteArray) -> DepthImage | None:
    """Decode a uint32 width, a uint32 height and the RVL data. Return None if they are invalid."""
    from kod_proposals.codecs.rvl import decode_rvl

    width = int.from_bytes(payload[:4].tobytes(), "little")
    height = int.from_bytes(payload[4:8].tobytes(), "little")
    if not (0 < width <= MAX_IMAGE_SIDE_PX and 0 < height <= MAX_IMAGE_SIDE_PX):
        return None
    return decode_rvl(payload[8:].tobytes(), width, height)


def _decode_raw_depth(message: Any) -> DepthImage:
    data = np.frombuffer(message.data, np.uint8)
    if message.encoding not in DEPTH_DTYPES:
        raise InputError(f"depth must be 16UC1 or 32FC1, not '{message.encoding}'")
    dtype = np.dtype(DEPTH_DTYPES[message.encoding]).newbyteorder(">" if message.is_bigendian else "<")
    width, height = message.width, message.height
    if not width or not height or message.step < width * dtype.itemsize or len(data) != height * message.step:
        raise make_size_mismatch_error(message, len(data))
    return np.ndarray((height, width), dtype, data, strides=(message.step, dtype.itemsize))
