"""Decoding of colour, depth and calibration messages."""

import gzip
import struct
from contextlib import suppress
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import zstandard
from helpers.image_encodings import ENCODING_NAMES, make_image_fields
from hypothesis import given, settings
from hypothesis import strategies as st

from kod_proposals.codecs.camera_info import decode_camera_info
from kod_proposals.codecs.image import encode_image
from kod_proposals.codecs.ros_depth import DEPTH_DTYPES, decode_depth_message
from kod_proposals.codecs.ros_image import COLOUR_ENCODINGS, ImageTopicDecoder, decode_image_message
from kod_proposals.errors import InputError

SMOOTH_IMAGE = cv2.resize(np.random.default_rng(0).integers(30, 220, (3, 4, 3), np.uint8), (128, 96))
CONSTANT_DEPTH_MM = np.full((4, 4), 1500, np.uint16)
RVL_FORMAT = "16UC1; compressedDepth rvl"
RVL_HEADER = bytes(12) + struct.pack("<II", 3, 2)  # For a width of 3 and a height of 2.

with_each_zstd_compressor = pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])


def make_raw_message(pixels, encoding):
    height, width = pixels.shape
    return SimpleNamespace(
        encoding=encoding, width=width, height=height, step=pixels[0].nbytes, is_bigendian=0, data=pixels.tobytes()
    )


def make_compressed_message(format_name, pixels, suffix=".png"):
    return SimpleNamespace(format=format_name, data=encode_image(pixels, suffix))


def make_zstd_message(pixels, encoding, compress):
    header = struct.pack("<IIBII", *pixels.shape[:2], 0, pixels[0].nbytes, len(encoding)) + encoding.encode()
    return SimpleNamespace(format="zstd", data=header + compress(pixels.tobytes()))


@pytest.fixture
def camera_info():
    """A ROS 1 CameraInfo with a region of interest."""
    return SimpleNamespace(
        width=640,
        height=480,
        distortion_model="plumb_bob",
        roi=SimpleNamespace(x_offset=100, y_offset=40, width=320, height=240),
        K=[500, 0, 320, 0, 500, 240, 0, 0, 1],
        P=[450, 0, 310, 0, 0, 450, 230, 0, 0, 0, 1, 0],
        D=[0.1],
    )


@pytest.mark.parametrize("encoding", ENCODING_NAMES)
@pytest.mark.parametrize(("padding", "is_big_endian"), [(0, False), (7, True)])
def test_every_encoding_round_trips(encoding, padding, is_big_endian):
    expected = cv2.cvtColor(SMOOTH_IMAGE, cv2.COLOR_BGR2GRAY)[..., None] if "mono" in encoding else SMOOTH_IMAGE
    max_mean_error = 2 if encoding.startswith(("bayer", "yuv", "nv")) else 0
    decoded = decode_image_message(SimpleNamespace(**make_image_fields(SMOOTH_IMAGE, encoding, padding, is_big_endian)))
    assert decoded.shape == SMOOTH_IMAGE.shape
    assert np.abs(decoded - expected.astype(float)).mean() <= max_mean_error


@pytest.mark.parametrize("overrides", [{"width": 129}, {"height": 95}, {"step": 100}, {"encoding": "rgba8"}])
def test_dimensions_that_contradict_the_data_are_rejected(overrides):
    with pytest.raises(InputError, match="contradict"):
        decode_image_message(SimpleNamespace(**make_image_fields(SMOOTH_IMAGE, "bgr8") | overrides))


@settings(max_examples=600)
@given(
    encoding=st.sampled_from([*COLOUR_ENCODINGS, *DEPTH_DTYPES, ""]),
    width=st.integers(0, 9),
    height=st.integers(0, 9),
    step=st.integers(0, 40),
    row_factor=st.sampled_from([1, 1.5]),
)
def test_any_raw_message_decodes_to_its_size_or_is_rejected(encoding, width, height, step, row_factor):
    data = bytes(int(row_factor * height) * step)
    message = SimpleNamespace(encoding=encoding, width=width, height=height, step=step, is_bigendian=0, data=data)
    for decode in (decode_image_message, decode_depth_message):
        with suppress(InputError):
            assert decode(message).shape[:2] == (height, width)


@given(st.sampled_from([".png", ".jpg"]), st.integers(0, 700), st.binary(max_size=8), st.integers(0, 3000))
def test_corrupt_compressed_message_decodes_or_is_rejected(suffix, offset, random_bytes, length):
    original = encode_image(SMOOTH_IMAGE, suffix)
    data = (original[:offset] + random_bytes + original[offset + len(random_bytes) :])[:length]
    with suppress(InputError):
        assert decode_image_message(SimpleNamespace(format="jpeg", data=data)).shape[2] == 3
    with pytest.raises(InputError):
        decode_depth_message(SimpleNamespace(format="16UC1; compressedDepth", data=bytes(12) + data))


@pytest.mark.parametrize(("encoding", "dtype"), [("16UC1", "<u2"), ("16UC1", ">u2"), ("32FC1", ">f4")])
def test_depth_with_padded_rows_decodes_in_either_byte_order(encoding, dtype):
    depth = np.arange(30, 42).reshape(3, 4).astype(dtype)
    rows = np.pad(depth.view(np.uint8), ((0, 0), (0, 3)))
    message = SimpleNamespace(
        encoding=encoding, data=rows.tobytes(), height=3, width=4, step=rows.shape[1], is_bigendian=dtype[0] == ">"
    )
    assert (decode_depth_message(message) == depth).all()


@pytest.mark.parametrize(
    ("format_name", "expected"), [("32FC1; compressedDepth", [[0, 2]]), ("16UC1; compressedDepth png", [[0, 4950]])]
)
def test_compressed_depth_is_dequantised_only_if_it_is_float(format_name, expected):
    header = bytes(4) + np.array([10100, -100], "<f4").tobytes()
    data = header + encode_image(np.array([[0, 4950]], np.uint16), ".png")
    assert decode_depth_message(SimpleNamespace(format=format_name, data=data)).tolist() == expected


def test_compressed_bayer_image_is_demosaiced():
    mosaic = make_image_fields(SMOOTH_IMAGE, "bayer_grbg8")["data"].reshape(96, 128)
    decoded = decode_image_message(make_compressed_message("bayer_grbg8; png compressed ", mosaic))
    assert np.abs(decoded - SMOOTH_IMAGE.astype(float)).mean() < 2


@pytest.mark.parametrize(("channel_order", "pixels"), [("rgb8", SMOOTH_IMAGE[..., ::-1]), ("bgr8", SMOOTH_IMAGE)])
def test_compressed_image_has_the_channel_order_that_its_format_ends_with(channel_order, pixels):
    message = make_compressed_message(f"rgb8; png compressed {channel_order}", pixels)
    assert (decode_image_message(message) == SMOOTH_IMAGE).all()


def test_16_bit_png_decodes_as_depth():
    message = make_compressed_message("16UC1; png compressed ", CONSTANT_DEPTH_MM)
    assert (decode_depth_message(message) == CONSTANT_DEPTH_MM).all()


def test_jpeg_is_rejected_as_depth():
    with pytest.raises(InputError, match="too few bits"):
        decode_depth_message(make_compressed_message("16UC1; jpeg compressed mono8", SMOOTH_IMAGE[..., 0], ".jpg"))


@with_each_zstd_compressor
def test_zstd_transport_decodes_colour(compress):
    assert (decode_image_message(make_zstd_message(SMOOTH_IMAGE[..., ::-1], "rgb8", compress)) == SMOOTH_IMAGE).all()


@with_each_zstd_compressor
def test_zstd_transport_decodes_depth(compress):
    assert (decode_depth_message(make_zstd_message(CONSTANT_DEPTH_MM, "16UC1", compress)) == CONSTANT_DEPTH_MM).all()


@with_each_zstd_compressor
def test_truncated_zstd_message_is_rejected(compress):
    message = make_zstd_message(CONSTANT_DEPTH_MM, "16UC1", compress)
    with pytest.raises(InputError):
        decode_depth_message(SimpleNamespace(format="zstd", data=message.data[:30]))


def test_rvl_decodes_a_known_sequence():
    # One zero, three non-zero pixels with differences of +1000, -1 and 0, and then two zeros.
    message = SimpleNamespace(format=RVL_FORMAT, data=RVL_HEADER + struct.pack("<II", 0x138AF310, 0x20000000))
    assert decode_depth_message(message).tolist() == [[0, 1000, 999], [999, 0, 0]]


@given(st.binary(max_size=24))
def test_any_rvl_data_decodes_to_its_size_or_is_rejected(random_bytes):
    with suppress(InputError):
        assert decode_depth_message(SimpleNamespace(format=RVL_FORMAT, data=RVL_HEADER + random_bytes)).shape == (2, 3)


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_mono16_is_scaled_by_its_bit_depth_and_does_not_flicker(bit_depth):
    decoder = ImageTopicDecoder()
    for grey in (SMOOTH_IMAGE[..., 0], SMOOTH_IMAGE[..., 0] // 8):
        message = make_raw_message(grey.astype("<u2") << (bit_depth - 8), "mono16")
        assert (decoder.decode_latest(message)[..., 0] == grey).all()


@pytest.mark.parametrize(("near", "far", "expected_near_m"), [(1500, 4000, 1.5), (1.5, 1000, 1.5), (40, 90, 40)])
def test_unit_of_float_depth_is_detected(near, far, expected_near_m):
    depth = np.full((32, 32), far, np.float32)
    depth[:8] = near
    depth[8:16] = np.nan
    assert decode_depth_message(make_raw_message(depth, "32FC1"))[0, 0] == expected_near_m


def test_raw_calibration_uses_k_and_the_region_of_interest(camera_info):
    camera_model = decode_camera_info(camera_info, rectified=False)
    assert camera_model.image_shape == (240, 320)
    assert camera_model.camera_matrix[0].tolist() == [500, 0, 220]
    assert camera_model.distortion[0] == 0.1


def test_rectified_calibration_uses_p_and_has_no_distortion(camera_info):
    camera_model = decode_camera_info(camera_info, rectified=True)
    assert camera_model.camera_matrix[1].tolist() == [0, 450, 190]
    assert not camera_model.distortion.any()


def test_zero_camera_matrix_is_rejected(camera_info):
    camera_info.K = [0] * 9
    with pytest.raises(InputError, match="not calibrated"):
        decode_camera_info(camera_info, rectified=False)
