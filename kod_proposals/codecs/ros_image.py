"""Decodes colour and grey image messages, from rclpy and from bags."""

import re
import struct
import zlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from kod_proposals.codecs.image import BitDepthReducer, decode_native_image, to_bgr
from kod_proposals.codecs.ros_messages import FrameTag, TaggedImage
from kod_proposals.core.array_types import BgrImage
from kod_proposals.errors import InputError

if TYPE_CHECKING:
    from kod_proposals.codecs.video_packets import VideoPacketDecoder


class PixelLayout(NamedTuple):
    """How a raw encoding stores its pixels."""

    channel_count: int
    bytes_per_channel: int
    bgr_conversion: int | None  # A `cv2.COLOR_*` code, or None if the pixels are BGR already.


# The channel count and the conversion of the encodings that have an 8-bit and a 16-bit variant.
_ENCODING_FAMILIES = {
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "mono": (1, cv2.COLOR_GRAY2BGR),
    # OpenCV names a Bayer pattern by its second row.
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
_PLANAR_YUV_ENCODINGS = {
    "nv12": PixelLayout(1, 1, cv2.COLOR_YUV2BGR_NV12),
    "nv21": PixelLayout(1, 1, cv2.COLOR_YUV2BGR_NV21),
}
_PACKED_YUV_ENCODINGS = {
    "yuv422": PixelLayout(2, 1, cv2.COLOR_YUV2BGR_UYVY),
    "uyvy": PixelLayout(2, 1, cv2.COLOR_YUV2BGR_UYVY),
    "yuv422_yuy2": PixelLayout(2, 1, cv2.COLOR_YUV2BGR_YUY2),
    "yuyv": PixelLayout(2, 1, cv2.COLOR_YUV2BGR_YUY2),
}
COLOUR_ENCODINGS = {
    **{
        f"{family}{bit_depth}": PixelLayout(channel_count, bit_depth // 8, conversion)
        for family, (channel_count, conversion) in _ENCODING_FAMILIES.items()
        for bit_depth in (8, 16)
    },
    **_PLANAR_YUV_ENCODINGS,
    **_PACKED_YUV_ENCODINGS,
    "8UC1": PixelLayout(1, 1, cv2.COLOR_GRAY2BGR),
    "8UC3": PixelLayout(3, 1, None),
    "8UC4": PixelLayout(4, 1, cv2.COLOR_BGRA2BGR),
}
VIDEO_CODEC_PATTERNS = {"h264": r"[hx]\.?264|avc", "hevc": r"[hx]\.?265|hevc", "av1": "av1", "vp9": "vp9"}
MAX_DECOMPRESSED_BYTES = 1 << 30

_MAX_HEADER_BYTES = 64  # The prefix of a compressed message that is searched for its encoding.
_ZSTD_HEADER = struct.Struct("<IIBII")  # Height, width, is_bigendian, step, and the length of the encoding's name.
_ZSTD_NAME_LENGTH_FIELD = slice(_ZSTD_HEADER.size - 4, _ZSTD_HEADER.size)
_PNG_SIGNATURE = b"\x89PNG"
_PNG_PIXEL_TYPE_FIELD = slice(24, 26)  # The bit depth and the colour type.
_PNG_16_BIT_GREY = b"\x10\x00"


def normalise_video_message(message: Any) -> Any:
    """Give a Foxglove or FFmpeg video packet the fields of a CompressedImage. Return other messages unchanged."""
    if hasattr(message, "timestamp"):
        header = SimpleNamespace(stamp=message.timestamp, frame_id=message.frame_id)
        return SimpleNamespace(header=header, format=message.format, data=message.data)
    if hasattr(message, "pts"):
        return SimpleNamespace(header=message.header, format=message.encoding, data=message.data)
    return message


def get_encoding(message: Any) -> str:
    """Return the pixel encoding before compression: "rgb8" for the format "rgb8; jpeg compressed bgr8"."""
    if not hasattr(message, "format"):
        return str(message.encoding)
    header = bytes(message.data[:_MAX_HEADER_BYTES])
    if message.format == "zstd":
        name_length = int.from_bytes(header[_ZSTD_NAME_LENGTH_FIELD], "little")
        return header[_ZSTD_HEADER.size : _ZSTD_HEADER.size + name_length].decode(errors="replace")
    is_16_bit_grey_png = header.startswith(_PNG_SIGNATURE) and header[_PNG_PIXEL_TYPE_FIELD] == _PNG_16_BIT_GREY
    if is_16_bit_grey_png and ";" not in message.format:
        return "mono16"
    return str(message.format.partition(";")[0].strip())


def get_video_codec(message: Any) -> str | None:
    """Return FFmpeg's name for the codec of a video packet, or None for a still image."""
    format_name = getattr(message, "format", "").lower()
    return next((codec for codec, pattern in VIDEO_CODEC_PATTERNS.items() if re.search(pattern, format_name)), None)


def is_video_message(message: Any) -> bool:
    """Return whether `message` is a video packet, whose decoding depends on the preceding messages."""
    return get_video_codec(message) is not None


def is_colour_message(message: Any) -> bool:
    """Return whether `message` can be converted to BGR, which excludes depth images."""
    if not hasattr(message, "format") or message.format == "zstd":
        return get_encoding(message) in COLOUR_ENCODINGS
    return not any(keyword in message.format for keyword in ("compressedDepth", "16UC1", "32FC1"))


def describe_unsupported_encoding(message: Any) -> str:
    """Return the error text for a message that `is_colour_message` rejects."""
    return f"'{get_encoding(message)}' is not a supported colour or grey encoding"


def make_size_mismatch_error(message: Any, byte_count: int) -> InputError:
    """Return the error for an Image whose `byte_count` bytes of data do not match its dimensions."""
    return InputError(
        f"{byte_count} bytes in rows of {message.step} contradict "
        f"a {message.width}x{message.height} {message.encoding} image"
    )


class ImageTopicDecoder:
    """Decodes one topic's Images or CompressedImages as 8-bit BGR. A video topic needs every message, in order."""

    def __init__(self) -> None:
        self._reduce_bit_depth = BitDepthReducer()
        self._video_decoder: VideoPacketDecoder | None = None

    def decode_latest(self, message: Any) -> BgrImage | None:
        """Return the newest image that `message` completes, or None if the video decoder needs more packets."""
        tagged_images = self.decode_images(message, FrameTag())
        if not tagged_images:
            return None
        _, image = tagged_images[-1]
        return image

    def decode_images(self, message: Any, tag: FrameTag) -> list[TaggedImage]:
        """Return the images that `message` completes. Those of a video may have the tags of earlier messages."""
        codec = get_video_codec(message)
        if codec is None:
            return [(tag, decode_image_message(message, self._reduce_bit_depth))]
        if self._video_decoder is None:
            from kod_proposals.codecs.video_packets import VideoPacketDecoder

            self._video_decoder = VideoPacketDecoder(codec)
        return self._video_decoder.decode_packet(bytes(message.data), tag)

    def flush(self) -> list[TaggedImage]:
        """Return the images that the video decoder still buffers."""
        return self._video_decoder.flush() if self._video_decoder else []


def decode_image_message(message: Any, reduce_bit_depth: BitDepthReducer | None = None) -> BgrImage:
    """Decode an Image, or a CompressedImage that is not a video packet, as 8-bit BGR."""
    if not is_colour_message(message):
        raise InputError(describe_unsupported_encoding(message))
    message = decompress_zstd_message(message)
    reduce_bit_depth = reduce_bit_depth or BitDepthReducer()
    if hasattr(message, "format"):
        return _decode_compressed_image(message, reduce_bit_depth)
    return _decode_raw_image(message, reduce_bit_depth)


def decompress_zstd_message(message: Any) -> Any:
    """Return the Image inside a message of the zstd transport. Return other messages unchanged."""
    if getattr(message, "format", "") != "zstd":
        return message
    import zstandard

    data = bytes(message.data)
    try:
        height, width, is_bigendian, step, name_length = _ZSTD_HEADER.unpack_from(data)
        payload = data[_ZSTD_HEADER.size + name_length :]
        max_byte_count = min(2 * height * step + 1, MAX_DECOMPRESSED_BYTES)
        if payload.startswith(zstandard.FRAME_HEADER):
            pixels = zstandard.ZstdDecompressor().stream_reader(payload).read(max_byte_count)
        else:  # Early releases of the transport use zlib. Adding 32 accepts a zlib or a gzip header.
            pixels = zlib.decompressobj(zlib.MAX_WBITS + 32).decompress(payload, max_byte_count)
    except (struct.error, zlib.error, zstandard.ZstdError) as error:
        raise InputError(f"a message of format 'zstd' is damaged: {error}") from error
    return SimpleNamespace(
        encoding=get_encoding(message), data=pixels, height=height, width=width, step=step, is_bigendian=is_bigendian
    )


def _decode_compressed_image(message: Any, reduce_bit_depth: BitDepthReducer) -> BgrImage:
    data = np.frombuffer(message.data, np.uint8)
    pixels = reduce_bit_depth(decode_native_image(data, f"a message of format '{message.format}'"))
    encoding = get_encoding(message)
    if pixels.ndim == 2 and encoding.startswith("bayer") and encoding in COLOUR_ENCODINGS:
        return cv2.cvtColor(pixels, COLOUR_ENCODINGS[encoding].bgr_conversion)
    image = to_bgr(pixels)
    # The format ends with the channel order that was passed to the encoder.
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if "compressed rgb" in message.format else image


def _decode_raw_image(message: Any, reduce_bit_depth: BitDepthReducer) -> BgrImage:
    data = np.frombuffer(message.data, np.uint8)
    layout = COLOUR_ENCODINGS[message.encoding]
    bytes_per_pixel = layout.channel_count * layout.bytes_per_channel
    # A planar encoding stores its chroma below its luma, at half the height.
    row_count = message.height * 3 // 2 if message.encoding in _PLANAR_YUV_ENCODINGS else message.height
    is_data_size_valid = message.step >= message.width * bytes_per_pixel and len(data) == row_count * message.step
    if not (is_data_size_valid and _is_image_size_valid(message.encoding, message.width, message.height)):
        raise make_size_mismatch_error(message, len(data))
    byte_order = ">" if message.is_bigendian else "<"
    dtype = np.dtype(f"{byte_order}u{layout.bytes_per_channel}")
    shape = (row_count, message.width, layout.channel_count)
    strides = (message.step, bytes_per_pixel, layout.bytes_per_channel)
    pixels = np.ascontiguousarray(reduce_bit_depth(np.ndarray(shape, dtype, data, strides=strides)))
    return pixels if layout.bgr_conversion is None else cv2.cvtColor(pixels, layout.bgr_conversion)


def _is_image_size_valid(encoding: str, width: int, height: int) -> bool:
    """Return whether both sides are at least 2, and even along each axis whose chroma is subsampled."""
    if min(width, height) < 2:
        return False
    if encoding in _PLANAR_YUV_ENCODINGS:
        return width % 2 == 0 and height % 2 == 0
    return encoding not in _PACKED_YUV_ENCODINGS or width % 2 == 0
