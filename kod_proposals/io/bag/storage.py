"""Reads the camera and pose messages of a bag, without ROS. A damaged bag yields its readable part, with a warning.

Each storage and compression library raises its own exception types, so this module catches `Exception`.
"""

import logging
import shutil
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import zstandard
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from kod_proposals.codecs.ros_image import normalise_video_message
from kod_proposals.codecs.ros_messages import (
    CAMERA_INFO_TYPE,
    FFMPEG_PACKET_TYPE,
    FOXGLOVE_VIDEO_TYPE,
    IMAGE_TYPES,
    POSE_TYPES,
    TF_TYPES,
)
from kod_proposals.errors import InputError
from kod_proposals.io.image_listing import NaturalSortKey, get_natural_sort_key
from kod_proposals.io.recording import is_bag_file

SUPPORTED_MESSAGE_TYPES = {*IMAGE_TYPES, CAMERA_INFO_TYPE, *TF_TYPES, *POSE_TYPES}
# The types that are missing from at least one standard typestore.
MESSAGE_DEFINITIONS = dict.fromkeys(TF_TYPES, "geometry_msgs/TransformStamped[] transforms") | {
    FOXGLOVE_VIDEO_TYPE: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
    FFMPEG_PACKET_TYPE: "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
    "bool is_bigendian\nuint8[] data",
}
MAX_DISCOVERY_IMAGE_COUNT = 300  # In a file without an index, topics that start after this many images are ignored.
INITIAL_SKIP_NS = 10**7  # The seek distance after a read error. It doubles until a read succeeds.
log = logging.getLogger(__name__)


class TopicInfo(NamedTuple):
    """The summary of one topic."""

    message_type: str
    first_message: Any  # The first that can be deserialised.
    message_count: int | None  # None if the bag has no index.


class BagRecord(NamedTuple):
    """A serialised message."""

    topic: str
    message_type: str
    arrival_ns: int
    data: bytes
    is_ros1: bool

    def deserialise_message(self) -> Any | None:
        """Return the message, or None if it is corrupt.

        The standard definitions are used, because the bag's own may be missing or damaged.
        """
        typestore = _get_typestore(self.is_ros1)
        deserialise = typestore.deserialize_ros1 if self.is_ros1 else typestore.deserialize_cdr
        data = self.data
        try:
            if not self.is_ros1 and data[:4] == zstandard.FRAME_HEADER:
                data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
            message = deserialise(data, self.message_type)
        except Exception:  # The generated parsers can raise any exception on corrupt data.
            return None
        return normalise_video_message(message)


class _BagPart(NamedTuple):
    """One file of a bag."""

    name: str  # The file name in the bag.
    path: Path  # The file itself, or its decompressed copy.
    has_index: bool


class BagStorage:
    """A bag file or directory, and the summary of its `topics`. Files are read directly, without metadata.yaml."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.topics: dict[str, TopicInfo] = {}
        self._last_error = ""
        self._temporary_directory: TemporaryDirectory[str] | None = None
        files = _list_bag_files(path)
        self._parts = [self._load_part(file) for file in files]
        if not self.topics and self._last_error:
            raise InputError(f"{path} cannot be read as a bag: {self._last_error}")
        missing_names = _read_listed_part_names(path) - {_get_uncompressed_name(file) for file in files}
        if missing_names:
            log.warning("%s lacks parts that its metadata.yaml lists: %s", path, ", ".join(sorted(missing_names)))

    def read_records(self, topics: Collection[str]) -> Iterator[BagRecord]:
        """Yield the records of `topics` in order of arrival."""
        for part in self._parts:
            try:
                if part.has_index:
                    yield from _read_indexed_records(part.path, topics)
                else:
                    yield from (record for record in _scan_records(part.path) if record.topic in topics)
            except Exception:
                log.warning("%s is cut off or damaged; what could be read of it is used", part.name)

    def _load_part(self, file: Path) -> _BagPart:
        """Decompress `file` if necessary, and add its topics to `topics`."""
        path = self._decompress_file(file) if file.suffix == ".zstd" else file
        try:
            summaries = _summarise_index(path)
        except Exception as error:
            self._last_error = " ".join(str(error).split())
            self._discover_topics_by_scanning(path)
            return _BagPart(file.name, path, has_index=False)
        for record, message_count in summaries:
            info = self.topics.get(record.topic) or TopicInfo(record.message_type, record.deserialise_message(), 0)
            self.topics[record.topic] = info._replace(message_count=(info.message_count or 0) + message_count)
        return _BagPart(file.name, path, has_index=True)

    def _decompress_file(self, file: Path) -> Path:
        self._temporary_directory = self._temporary_directory or TemporaryDirectory(prefix="kod-")
        output_path = Path(self._temporary_directory.name, file.stem)
        with zstandard.open(file) as source, output_path.open("wb") as destination:
            try:
                shutil.copyfileobj(source, destination)
            except zstandard.ZstdError as error:  # The output so far is read as a truncated file.
                self._last_error = str(error)
        return output_path

    def _discover_topics_by_scanning(self, path: Path) -> None:
        image_count = 0
        with suppress(Exception):  # `read_records` reports the damage.
            for record in _scan_records(path):
                if record.topic not in self.topics and (message := record.deserialise_message()):
                    self.topics[record.topic] = TopicInfo(record.message_type, message, None)
                if record.message_type in IMAGE_TYPES:
                    image_count += 1
                if image_count == MAX_DISCOVERY_IMAGE_COUNT:
                    return


@cache
def _get_typestore(is_ros1: bool) -> Typestore:
    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for message_type in MESSAGE_DEFINITIONS.keys() - typestore.types.keys():
        typestore.register(get_types_from_msg(MESSAGE_DEFINITIONS[message_type], message_type))
    return typestore


def _list_bag_files(path: Path) -> list[Path]:
    entries = path.iterdir() if path.is_dir() else [path]
    files = sorted(filter(is_bag_file, entries), key=_get_part_sort_key)
    # Playing a compressed bag leaves its decompressed parts beside the compressed ones.
    return [file for file in files if not (file.suffix == ".zstd" and file.with_suffix("") in files)]


def _get_uncompressed_name(file: Path) -> str:
    return file.name.removesuffix(".zstd")


def _get_part_sort_key(file: Path) -> NaturalSortKey:
    return get_natural_sort_key(file.with_name(_get_uncompressed_name(file)))


def _read_listed_part_names(directory: Path) -> set[str]:
    """Return the file names that metadata.yaml lists, or none if it is missing or invalid."""
    import yaml

    try:
        metadata = yaml.load((directory / "metadata.yaml").read_bytes(), yaml.BaseLoader)
        relative_paths = metadata["rosbag2_bagfile_information"]["relative_file_paths"]
        return {_get_uncompressed_name(Path(relative_path)) for relative_path in relative_paths}
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return set()


def _open_reader(path: Path) -> Any:
    return rosbag1.Reader(path) if path.suffix.lower() == ".bag" else rosbag2.Reader(path)


def _summarise_index(path: Path) -> list[tuple[BagRecord, int]]:
    """Return the first valid record and the message count of each supported topic. Raise if the index is invalid."""
    summaries = []
    with _open_reader(path) as reader:
        for topic in reader.topics.values():
            if topic.msgtype not in SUPPORTED_MESSAGE_TYPES or not topic.msgcount:
                continue
            for record in _read_connections(reader, topic.connections):
                if record.deserialise_message() is not None:
                    summaries.append((record, topic.msgcount))
                    break
    return summaries


def _read_connections(reader: Any, connections: list[Any], start_ns: int | None = None) -> Iterator[BagRecord]:
    is_ros1 = isinstance(reader, rosbag1.Reader)
    for connection, arrival_ns, data in reader.messages(connections, start_ns):
        yield BagRecord(connection.topic, connection.msgtype, arrival_ns, data, is_ros1)


def _read_indexed_records(path: Path, topics: Collection[str]) -> Iterator[BagRecord]:
    """Yield the records of `topics`, seeking past damaged sections. The last read error is raised at the end."""
    with _open_reader(path) as reader:
        connections = [
            connection
            for connection in reader.connections
            if connection.topic in topics and connection.msgtype in SUPPORTED_MESSAGE_TYPES
        ]
        start_ns = None
        last_arrival_ns = reader.start_time
        skip_ns = INITIAL_SKIP_NS
        last_error = None
        while connections and (start_ns is None or start_ns < reader.end_time):
            try:
                for record in _read_connections(reader, connections, start_ns):
                    last_arrival_ns = max(last_arrival_ns, record.arrival_ns)
                    skip_ns = INITIAL_SKIP_NS
                    yield record
                break
            except Exception as error:
                last_error = error
                start_ns = last_arrival_ns + skip_ns
                skip_ns *= 2
        if last_error:
            raise last_error


def _scan_records(path: Path) -> Iterator[BagRecord]:
    """Iterate over the supported records in file order, without the index."""
    scan_file = _scan_mcap if path.suffix.lower() == ".mcap" else _scan_sqlite
    return (record for record in scan_file(path) if record.message_type in SUPPORTED_MESSAGE_TYPES)


def _scan_mcap(path: Path) -> Iterator[BagRecord]:
    from mcap.reader import NonSeekingReader

    with path.open("rb") as file:
        for schema, channel, message in NonSeekingReader(file).iter_messages(log_time_order=False):
            message_type = schema.name if schema else ""
            if "/msg/" not in message_type:  # A ROS 1 name.
                message_type = message_type.replace("/", "/msg/")
            is_ros1 = channel.message_encoding == "ros1"
            yield BagRecord(channel.topic, message_type, message.log_time, message.data, is_ros1)


def _scan_sqlite(path: Path) -> Iterator[BagRecord]:
    uri = f"{path.absolute().as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as connection:
        # This makes SQLite accept a file that is shorter than its header states.
        connection.execute("PRAGMA writable_schema = ON")
        query = "SELECT name, type, timestamp, data FROM messages CROSS JOIN topics ON topic_id = topics.id"
        for topic, message_type, arrival_ns, data in connection.execute(query):
            yield BagRecord(topic, message_type, arrival_ns, data, is_ros1=False)
