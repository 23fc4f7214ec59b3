"""Reading bags in each storage format, and damaged inputs of every type."""

import shutil

import mcap.writer
import numpy as np
import pytest
import zstandard
from helpers.recordings import SAMPLE_IMAGES, assert_images_equal, read_frames, write_video
from rosbags import rosbag1
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from kod_proposals.codecs.image import encode_image
from kod_proposals.demo.scene import CAMERA_MODEL
from kod_proposals.errors import InputError
from kod_proposals.geometry import Sensing
from kod_proposals.io.bag.writer import (
    make_frame_messages,
    make_header,
    make_image_message,
    make_message,
    write_messages,
)
from kod_proposals.io.recording import Shot

START_NS = 1_700_000_000 * 10**9
FRAME_INTERVAL_NS = 10**8
DEPTHS_MM = list(range(900, 906))
SHOTS = [
    Shot(
        image,
        START_NS + index * FRAME_INTERVAL_NS,
        sensing=Sensing("eye", CAMERA_MODEL, np.full((120, 160), DEPTHS_MM[index], np.uint16)),
    )
    for index, image in enumerate(SAMPLE_IMAGES)
]
STORAGE_SUFFIXES = {StoragePlugin.MCAP: ".mcap", StoragePlugin.SQLITE3: ".db3"}


def write_test_bag(
    path, shots=SHOTS, storage=StoragePlugin.MCAP, compression=None, extra_messages=(), omitted_topic=None
):
    writer = Writer(path, version=8, storage_plugin=storage)
    if compression:
        writer.set_compression(compression, CompressionFormat.ZSTD)
    messages = []
    for shot in shots:
        messages += [message for message in make_frame_messages(shot) if message[0] != omitted_topic]
    write_messages(writer, [*messages, *extra_messages])
    return path


def write_bag_file(directory, shots, storage=StoragePlugin.MCAP, compression=None):
    """Write a bag, and return the path of its only data file."""
    write_test_bag(directory, shots, storage, compression)
    (path,) = (path for path in directory.iterdir() if path.name != "metadata.yaml")
    return path


def make_long_sequence(start_ns):
    return [shot._replace(stamp=start_ns + index * FRAME_INTERVAL_NS) for index, shot in enumerate(SHOTS * 10)]


def serialise_ros1_images(typestore):
    """Yield the stamp and the ROS 1 Image data of each of `SHOTS`."""
    for sequence_number, shot in enumerate(SHOTS):
        stamp = make_header(shot.stamp, "eye").stamp
        header = typestore.types["std_msgs/msg/Header"](sequence_number, stamp, "eye")
        message = make_image_message(header, shot.image, "bgr8")
        yield shot.stamp, typestore.serialize_ros1(message, message.__msgtype__)


def write_small_input(directory, suffix):
    path = directory / f"input{suffix}"
    if suffix == ".mp4":
        return write_video(path, SAMPLE_IMAGES[:2])
    if suffix == ".png":
        path.write_bytes(encode_image(SAMPLE_IMAGES[0], suffix))
        return path
    shots = [Shot(SAMPLE_IMAGES[0][:16, :16], stamp_ns) for stamp_ns in range(3)]
    return write_bag_file(directory / "bag", shots, StoragePlugin.MCAP if suffix == ".mcap" else StoragePlugin.SQLITE3)


@pytest.fixture
def compressed_split_bag(tmp_path):
    """A directory with three compressed parts and no metadata.yaml. The last part was written to `tmp_path`/last."""
    directory = tmp_path / "walk"
    directory.mkdir()
    for number, shots in ((2, SHOTS[:2]), (9, SHOTS[2:4])):
        path = write_bag_file(tmp_path / str(number), shots, StoragePlugin.SQLITE3, CompressionMode.FILE)
        shutil.move(path, directory / f"walk_{number}.db3.zstd")
    path = write_bag_file(tmp_path / "last", SHOTS[4:], StoragePlugin.SQLITE3, CompressionMode.MESSAGE)
    shutil.move(path, directory / "walk_10.db3")
    return directory


@pytest.fixture
def unaligned_depth_bag(tmp_path):
    """A bag whose only depth message is in another coordinate frame than the images."""
    depth = make_image_message(make_header(START_NS, "other"), SHOTS[0].sensing.depth, "16UC1")
    return write_test_bag(tmp_path / "bag", extra_messages=[("/depth", START_NS, depth)], omitted_topic="/camera/depth")


@pytest.mark.parametrize(
    ("storage", "compression"),
    [
        (StoragePlugin.MCAP, None),
        (StoragePlugin.MCAP, CompressionMode.STORAGE),
        (StoragePlugin.SQLITE3, None),
        (StoragePlugin.SQLITE3, CompressionMode.FILE),
        (StoragePlugin.SQLITE3, CompressionMode.MESSAGE),
    ],
)
def test_bag_round_trips_pixels_stamps_calibration_and_depth(tmp_path, storage, compression):
    shots = read_frames(write_test_bag(tmp_path / "küche 1", storage=storage, compression=compression))
    assert_images_equal(shots)
    assert [shot.stamp for shot in shots] == [shot.stamp for shot in SHOTS]
    assert [shot.sensing.depth[0, 0] for shot in shots] == DEPTHS_MM
    assert (shots[0].sensing.lens.camera_matrix == CAMERA_MODEL.camera_matrix).all()


@pytest.mark.parametrize(("storage", "suffix"), STORAGE_SUFFIXES.items())
def test_split_bag_and_a_single_part_are_read_without_metadata(tmp_path, storage, suffix):
    directory = tmp_path / "walk #2?"
    directory.mkdir()
    for number, shots in ((2, SHOTS[:4]), (10, SHOTS[4:])):
        shutil.move(write_bag_file(tmp_path / str(number), shots, storage), directory / f"walk_{number}{suffix}")
    assert_images_equal(read_frames(directory))
    assert_images_equal(read_frames(directory / f"walk_2{suffix}"), SAMPLE_IMAGES[:4])


@pytest.mark.parametrize("storage", STORAGE_SUFFIXES)
def test_truncated_bag_gives_its_first_frames_and_a_warning(tmp_path, caplog, storage):
    written_shots = make_long_sequence(start_ns=0)
    path = write_bag_file(tmp_path / "bag", written_shots, storage)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    shots = read_frames(path.parent)
    assert 20 < len(shots) < 45
    assert_images_equal(shots, [shot.image for shot in written_shots[: len(shots)]])
    assert "cut off" in caplog.text


def test_compressed_parts_are_read_without_metadata(compressed_split_bag, caplog):
    assert_images_equal(read_frames(compressed_split_bag))
    assert not caplog.text


def test_missing_part_that_the_metadata_lists_causes_a_warning(tmp_path, compressed_split_bag, caplog):
    shutil.move(tmp_path / "last/metadata.yaml", compressed_split_bag)
    assert_images_equal(read_frames(compressed_split_bag))
    assert "lacks parts that its metadata.yaml lists: last.db3" in caplog.text


def test_reading_continues_after_a_damaged_chunk(tmp_path, caplog):
    written_shots = make_long_sequence(start_ns=FRAME_INTERVAL_NS)
    path = write_bag_file(tmp_path / "bag", written_shots, compression=CompressionMode.STORAGE)
    data = bytearray(path.read_bytes())
    chunk_offset = data.index(zstandard.FRAME_HEADER, len(data) // 3)
    data[chunk_offset : chunk_offset + 8] = bytes(8)
    path.write_bytes(data)
    stamps_ns = [shot.stamp for shot in read_frames(path)]
    assert 35 < len(stamps_ns) < 60
    assert stamps_ns == sorted(set(stamps_ns))
    assert stamps_ns[-1] == written_shots[-1].stamp
    assert "damaged" in caplog.text


def test_ros1_messages_in_mcap_are_read(tmp_path):
    path = tmp_path / "old.mcap"
    with path.open("wb") as file:
        writer = mcap.writer.Writer(file)
        writer.start("ros1")
        schema_id = writer.register_schema("sensor_msgs/Image", "ros1msg", b"")
        channel_id = writer.register_channel("/image", "ros1", schema_id)
        for stamp_ns, data in serialise_ros1_images(get_typestore(Stores.ROS1_NOETIC)):
            writer.add_message(channel_id, stamp_ns, data, stamp_ns)
        writer.finish()
    assert_images_equal(read_frames(path))


def test_ros1_bag_is_read(tmp_path):
    path = tmp_path / "old.bag"
    typestore = get_typestore(Stores.ROS1_NOETIC)
    with rosbag1.Writer(path) as writer:
        connection = writer.add_connection("/image", "sensor_msgs/msg/Image", typestore=typestore)
        for stamp_ns, data in serialise_ros1_images(typestore):
            writer.write(connection, stamp_ns, data)
    assert_images_equal(read_frames(path))


def test_jpeg_of_depth_is_neither_depth_nor_a_camera(tmp_path):
    jpeg = np.frombuffer(encode_image(SAMPLE_IMAGES[0][..., 0], ".jpg"), np.uint8)
    header = make_header(START_NS, "eye")
    message = make_message("sensor_msgs/CompressedImage", header, "16UC1; jpeg compressed mono8", jpeg)
    path = write_test_bag(tmp_path / "bag", extra_messages=[("/camera/image_depth/compressed", START_NS, message)])
    assert [shot.sensing.depth[0, 0] for shot in read_frames(path)] == DEPTHS_MM


def test_unaligned_depth_is_ignored_with_a_warning(unaligned_depth_bag, caplog):
    assert read_frames(unaligned_depth_bag)[0].sensing.depth is None
    assert "/depth is not in the frame 'eye'" in caplog.text


def test_unaligned_depth_is_used_on_request(unaligned_depth_bag):
    shots = read_frames(unaligned_depth_bag, depth="/depth")
    assert [shot.sensing.depth is not None for shot in shots] == [True] + [False] * 5


@pytest.mark.parametrize("suffix", [".mcap", ".db3", ".mp4", ".png"])
def test_corrupt_file_is_read_or_rejected_by_name(tmp_path, suffix):
    path = write_small_input(tmp_path, suffix)
    original = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(0)
    error_messages = []
    for attempt in range(40):
        length = rng.integers(1, len(original)) if attempt % 2 else len(original)
        data = original[:length].copy()
        data[rng.integers(len(data), size=20)] = rng.integers(256, size=20)
        data.tofile(path)
        try:
            assert all(shot.image.shape[2] == 3 for shot in read_frames(path))
        except InputError as error:
            error_messages.append(str(error))
    assert error_messages
    assert all(path.name in message for message in error_messages)
