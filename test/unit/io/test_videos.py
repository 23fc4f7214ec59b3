"""Reading video files, video topics and streams, and writing video files."""

import resource
import socket
import struct
import threading
from contextlib import contextmanager
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from helpers.recordings import SAMPLE_IMAGES, assert_images_equal, read_frames, write_video
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from kod_proposals.codecs.ros_messages import FFMPEG_PACKET_TYPE, FOXGLOVE_VIDEO_TYPE
from kod_proposals.errors import InputError
from kod_proposals.io.bag.storage import MESSAGE_DEFINITIONS
from kod_proposals.io.bag.writer import make_header, make_message, write_messages
from kod_proposals.io.recording import StreamSource

BAR_IMAGE_WIDTH_PX = 96
BAR_IMAGE_HEIGHT_PX = 64
FRAME_INTERVAL_NS = 10**8
VIDEO_SUFFIXES = [".mp4", ".mkv", ".avi"]


def draw_bar_image(index):
    """Return an image that encodes `index` in the width of a white bar."""
    image = np.zeros((BAR_IMAGE_HEIGHT_PX, BAR_IMAGE_WIDTH_PX, 3), np.uint8)
    return cv2.rectangle(image, (0, 0), (2 * index + 1, BAR_IMAGE_HEIGHT_PX - 1), (255, 255, 255), cv2.FILLED)


BAR_IMAGES = [draw_bar_image(index) for index in range(40)]


def decode_bar_indices(shots):
    return [round((shot.image > 127).mean() * BAR_IMAGE_WIDTH_PX / 2) - 1 for shot in shots]


def encode_video(path, images=BAR_IMAGES, codec="libx264", muxer_options=None, first_pts=0, pixel_aspect_ratio=None):
    """Write `images` at 10 Hz with PyAV, independently of `VideoWriter`."""
    with av.open(str(path), "w", options=muxer_options) as container:
        height, width = images[0].shape[:2]
        stream = container.add_stream(codec, 10, {"g": "10"}, width=width, height=height, pix_fmt="yuv420p")
        if pixel_aspect_ratio:
            stream.codec_context.sample_aspect_ratio = pixel_aspect_ratio
        for pts, image in enumerate(images, first_pts):
            frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            frame.pts = pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def encode_bar_packets(codec, b_frame_count):
    """Return the packets of `BAR_IMAGES` as byte arrays, with a key frame every ten frames."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width = BAR_IMAGE_WIDTH_PX
    encoder.height = BAR_IMAGE_HEIGHT_PX
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 10)
    parameters = f"keyint=10:scenecut=0:open-gop=0:repeat-headers=1:bframes={b_frame_count}"
    encoder.options = {f"{codec.removeprefix('lib')}-params": parameters}
    packets = []
    for image in BAR_IMAGES:
        packets += encoder.encode(av.VideoFrame.from_ndarray(image, format="bgr24"))
    packets += encoder.encode(None)
    return [np.frombuffer(bytes(packet), np.uint8) for packet in packets]


@contextmanager
def limit_file_size(max_byte_count):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_frame_rate_round_trips(tmp_path):
    shots = read_frames(write_video(tmp_path / "台所 1.mp4", SAMPLE_IMAGES))
    assert [shot.stamp for shot in shots] == [index * 2 * 10**8 for index in range(6)]


def test_single_frame_round_trips(tmp_path):
    assert len(read_frames(write_video(tmp_path / "one.mp4", SAMPLE_IMAGES[:1]))) == 1


def test_odd_size_is_written(tmp_path):
    images = [image[1:, 1:].copy() for image in SAMPLE_IMAGES]
    assert len(read_frames(write_video(tmp_path / "odd.mp4", images))) == 6


@pytest.mark.parametrize(
    ("display_matrix", "expected"),
    [
        ((0, 1, -1, 0), np.rot90(SAMPLE_IMAGES[0], -1)),
        ((0, -1, 1, 0), np.rot90(SAMPLE_IMAGES[0])),
        ((-1, 0, 0, -1), np.rot90(SAMPLE_IMAGES[0], 2)),
        ((-1, 0, 0, 1), SAMPLE_IMAGES[0][:, ::-1]),
        ((0, 1, 1, 0), SAMPLE_IMAGES[0].swapaxes(0, 1)),
    ],
)
def test_display_matrix_is_applied(tmp_path, display_matrix, expected):
    path = write_video(tmp_path / "phone.mp4", SAMPLE_IMAGES)
    data = bytearray(path.read_bytes())
    # The track header stores the matrix in 16.16 fixed point.
    struct.pack_into(">2i4x2i", data, data.index(b"tkhd") + 44, *(value << 16 for value in display_matrix))
    path.write_bytes(data)
    assert np.abs(read_frames(path)[0].image - expected.astype(float)).mean() < 6


def test_anamorphic_pixels_become_square(tmp_path):
    path = encode_video(tmp_path / "wide.mp4", pixel_aspect_ratio=Fraction(4, 3))
    assert read_frames(path)[0].image.shape == (64, 128, 3)


def test_av1_is_read(tmp_path):
    assert decode_bar_indices(read_frames(encode_video(tmp_path / "av1.mkv", BAR_IMAGES[:3], "libsvtav1"))) == [0, 1, 2]


def test_metadata_that_is_not_utf_8_is_tolerated(tmp_path):
    path = write_video(tmp_path / "old.avi", SAMPLE_IMAGES)
    path.write_bytes(path.read_bytes().replace(b"Written", b"Wr\xeftten"))
    assert len(read_frames(path)) == 6


def test_variable_frame_rate_and_odd_size_are_read(tmp_path, caplog):
    path = tmp_path / "phone.mkv"
    images = [image[1:, 1:].copy() for image in SAMPLE_IMAGES]
    times_ms = [0, 30, 70, 400, 900, 933]
    time_base = Fraction(1, 1000)
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 30, width=159, height=119, pix_fmt="bgr0", time_base=time_base)
        for image, time_ms in zip(images, times_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            frame.pts = time_ms
            frame.time_base = time_base
            container.mux(stream.encode(frame))
    shots = read_frames(path)
    assert_images_equal(shots, images)
    assert [shot.stamp // 10**6 for shot in shots] == times_ms
    assert not caplog.text


def test_damaged_packet_drops_one_frame_and_preserves_later_numbers(tmp_path, caplog):
    path = encode_video(tmp_path / "clip.mp4")
    with av.open(path) as container:
        offset, size = [(packet.pos, packet.size) for packet in container.demux()][14]
    data = bytearray(path.read_bytes())
    data[offset : offset + size] = bytes(size)
    path.write_bytes(data)
    shots = read_frames(path)
    assert len(shots) == 39
    assert [shot.number for shot in shots[-20:]] == decode_bar_indices(shots[-20:]) == list(range(20, 40))
    assert "skipped 1 damaged" in caplog.text


def test_trimmed_clip_is_not_reported_as_truncated(tmp_path, caplog):
    shots = read_frames(encode_video(tmp_path / "trimmed.mp4", first_pts=-8))
    assert decode_bar_indices(shots) == list(range(8, 40))
    assert shots[0].stamp == 0
    assert not caplog.text


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_truncated_video_gives_its_first_frames_and_a_warning(tmp_path, caplog, suffix):
    muxer_options = {"movflags": "faststart"} if suffix == ".mp4" else None
    path = encode_video(tmp_path / f"truncated{suffix}", SAMPLE_IMAGES * 5, "mpeg4", muxer_options)
    assert len(read_frames(path)) == 30
    assert not caplog.text
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert 8 < len(read_frames(path)) < 25
    assert "of its 30 frames" in caplog.text


@pytest.mark.parametrize(
    ("codec", "format_name", "b_frame_count"), [("libx264", "h264", 0), ("libx264", "H.264", 2), ("libx265", "h265", 0)]
)
def test_video_topic_is_read_from_its_first_key_frame(tmp_path, caplog, codec, format_name, b_frame_count):
    messages = []
    for index, data in enumerate(encode_bar_packets(codec, b_frame_count)):
        stamp_ns = index * FRAME_INTERVAL_NS
        message = make_message("sensor_msgs/CompressedImage", make_header(stamp_ns, "eye"), format_name, data)
        messages.append(("/video", stamp_ns, message))
    write_messages(Writer(tmp_path / "bag", version=8), messages[3:])
    shots = read_frames(tmp_path / "bag")
    assert decode_bar_indices(shots) == [shot.stamp // FRAME_INTERVAL_NS for shot in shots] == list(range(10, 40))
    assert caplog.text.count("skipped") == 1
    assert "skipped 7 frames" in caplog.text


@pytest.mark.parametrize("message_type", [FOXGLOVE_VIDEO_TYPE, FFMPEG_PACKET_TYPE])
def test_foxglove_and_ffmpeg_transport_messages_are_read(tmp_path, message_type):
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    typestore.register(get_types_from_msg(MESSAGE_DEFINITIONS[message_type], message_type))
    message_class = typestore.types[message_type]
    with av.open(encode_video(tmp_path / "clip.ts", BAR_IMAGES[:5])) as container:
        packets = [np.frombuffer(bytes(packet), np.uint8) for packet in container.demux() if packet.size]
    with Writer(tmp_path / "bag", version=8) as writer:
        connection = writer.add_connection("/video", message_type, typestore=typestore)
        for index, data in enumerate(packets):
            header = make_header(index, "eye")
            if message_type == FOXGLOVE_VIDEO_TYPE:
                message = message_class(header.stamp, "eye", data, "h264")
            else:
                message = message_class(
                    header, BAR_IMAGE_WIDTH_PX, BAR_IMAGE_HEIGHT_PX, "libx264", index, 0, False, data
                )
            writer.write(connection, index, typestore.serialize_cdr(message, message_type))
    assert decode_bar_indices(read_frames(tmp_path / "bag")) == list(range(5))


def test_network_stream_is_read(tmp_path):
    data = encode_video(tmp_path / "clip.ts").read_bytes()

    def serve_video(server):
        connection, _ = server.accept()
        with connection:
            connection.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        thread = threading.Thread(target=serve_video, args=(server,))
        thread.start()
        _, port = server.getsockname()
        assert decode_bar_indices(read_frames(StreamSource(f"tcp://127.0.0.1:{port}"))) == list(range(40))
        thread.join()


def test_stream_error_omits_the_credentials_and_the_query():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        _, port = non_listening_socket.getsockname()
        with pytest.raises(InputError, match=r"^rtsp://127.0.0.1:\d+/live cannot be opened: Connection refused$"):
            read_frames(StreamSource(f"rtsp://admin:p@ss@127.0.0.1:{port}/live?token=secret"))


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_write_error_preserves_the_existing_video_which_stays_replaceable(tmp_path, suffix):
    path = tmp_path / f"output{suffix}"
    original = write_video(path, SAMPLE_IMAGES).read_bytes()
    with limit_file_size(2000), pytest.raises(InputError, match="cannot be written"):
        write_video(path, SAMPLE_IMAGES * 3)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [original]
    assert len(read_frames(write_video(path, SAMPLE_IMAGES * 30))) == 180
    assert len(read_frames(write_video(path, SAMPLE_IMAGES))) == 6


def test_video_without_the_file_signature_is_not_replaced(tmp_path):
    path = encode_video(tmp_path / "holiday.mp4")
    original = path.read_bytes()
    with pytest.raises(InputError, match="not from an earlier run"):
        write_video(path, SAMPLE_IMAGES)
    assert path.read_bytes() == original
