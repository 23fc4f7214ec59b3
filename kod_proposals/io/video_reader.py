"""Reads video files, webcams and network streams."""

import heapq
import logging
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from kod_proposals.core.array_types import BgrImage
from kod_proposals.core.images import check_image_size
from kod_proposals.core.loopback import is_loopback_url
from kod_proposals.errors import InputError
from kod_proposals.io.recording import Recording, Shot, StreamSource
from kod_proposals.sensing.timestamps import NS_PER_SECOND

TEXT_ART_CODECS = ("ansi", "bintext", "idf", "xbin")  # With these, FFmpeg would decode a text file as a video.
STREAM_TIMEOUT_S = 10.0
DEFAULT_FRAME_RATE_HZ = Fraction(30)
MIN_DURATION_FRACTION = 0.95  # A video with less of its stated duration is reported as truncated.
log = logging.getLogger(__name__)


def open_video(source: Path | StreamSource) -> Recording:
    """Open the default video stream of a file, a webcam or a URL."""
    try:
        container = _open_container(source)
    except av.FFmpegError as error:
        if isinstance(source, StreamSource) or isinstance(error, PermissionError):
            raise InputError(f"{source} cannot be opened: {error.strerror}") from None
        raise _make_no_video_error(source) from error
    stream = _select_video_stream(container)
    if stream is None or stream.codec_context is None or stream.codec_context.name in TEXT_ART_CODECS:
        container.close()
        raise _make_no_video_error(source)
    reader = _VideoReader(source, container, stream)
    return Recording(reader.read_frames(), reader.stated_frame_count)


def _open_container(source: Path | StreamSource) -> Any:
    open_arguments: dict[str, Any] = {}
    if isinstance(source, StreamSource):
        address = source.address
        open_arguments["timeout"] = STREAM_TIMEOUT_S
        if source.is_device:
            open_arguments["format"] = "v4l2"
        else:
            open_arguments["options"] = {"rtsp_flags": "prefer_tcp"}
            if is_loopback_url(address):
                open_arguments["options"]["http_proxy"] = ""  # Overrides the environment variable.
    else:
        address = str(source.resolve())
    try:
        return av.open(address, **open_arguments)
    except UnicodeDecodeError:  # Only older PyAV fails on a tag that is not UTF-8, and only it has this option.
        open_arguments["metadata_errors"] = "replace"
        return av.open(address, **open_arguments)


def _select_video_stream(container: Any) -> Any | None:
    """Return the default video stream, or else the first. Cover art is excluded."""
    disposition = av.stream.Disposition
    streams = [stream for stream in container.streams.video if not stream.disposition & disposition.attached_pic]
    return max(streams, key=lambda stream: bool(stream.disposition & disposition.default), default=None)


def _make_no_video_error(source: Path | StreamSource) -> InputError:
    return InputError(
        f"{source} is not a video, an image or a bag that can be read; a video that was cut off may lack its index"
    )


class _VideoReader:
    """Decodes one stream, and skips damaged packets."""

    def __init__(self, source: Path | StreamSource, container: Any, stream: Any) -> None:
        self._source = source
        self._container = container
        self._stream = stream
        stream.codec_context.thread_count = 1
        self._frame_interval_s = float(1 / (stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE_HZ))
        self._duration_s = _get_duration_s(container, stream)
        # `stream.frames` of a trimmed clip includes frames that are not displayed. A count of 0 is unknown.
        frame_counts = (stream.frames, round(self._duration_s / self._frame_interval_s))
        self.stated_frame_count = min((count for count in frame_counts if count), default=None)
        self._packet_count = 0
        self._damaged_packet_count = 0
        self._demux_error = ""
        self._pending_pts_heap: list[int] = []  # Presentation timestamps of the packets without a frame so far.

    def read_frames(self) -> Iterator[Shot]:
        """Yield the frames. A lost frame uses up its number, so that labels and trajectories stay aligned."""
        number = 0
        end_time_s = 0.0
        start_pts = self._stream.start_time
        converter = None
        with self._container:
            for frame in self._decode_frames():
                number += self._pop_lost_frame_count(frame.pts)
                if converter is None:
                    converter = _DisplayConverter(frame, self._stream.sample_aspect_ratio, self._source)
                if start_pts is None:
                    start_pts = frame.pts
                nominal_time_s = number * self._frame_interval_s
                time_s = nominal_time_s if frame.pts is None else (frame.pts - start_pts) * self._stream.time_base
                frame_duration_s = (frame.duration or 0) * self._stream.time_base or self._frame_interval_s
                end_time_s = max(end_time_s, time_s + frame_duration_s)
                stamp_ns = max(0, round(time_s * NS_PER_SECOND))
                yield Shot(converter.convert_frame(frame), stamp_ns, round(nominal_time_s * NS_PER_SECOND), number)
                number += 1
            if number:
                self._log_damage(number, end_time_s)

    def _decode_frames(self) -> Iterator[Any]:
        for packet in self._demux_packets():
            if packet is not None:
                self._packet_count += 1
                if packet.pts is not None and not packet.is_discard:
                    heapq.heappush(self._pending_pts_heap, packet.pts)
            try:
                yield from self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._damaged_packet_count += 1

    def _demux_packets(self) -> Iterator[Any]:
        """Yield the packets and then None, which flushes the decoder."""
        try:
            yield from (packet for packet in self._container.demux(self._stream) if packet.size)
        except (av.FFmpegError, IndexError) as error:  # PyAV raises IndexError for a stream that appears midway.
            self._demux_error = getattr(error, "strerror", "its streams change")
        yield None

    def _pop_lost_frame_count(self, pts: int | None) -> int:
        """Remove the pending packets up to `pts`, and return how many earlier ones were lost to damage."""
        if pts is None:
            self._pending_pts_heap.clear()
            return 0
        lost_count = 0
        while self._pending_pts_heap and self._pending_pts_heap[0] <= pts:
            if heapq.heappop(self._pending_pts_heap) != pts:
                lost_count += 1
        return lost_count if self._damaged_packet_count else 0

    def _log_damage(self, frame_count: int, end_time_s: float) -> None:
        if self._damaged_packet_count:
            log.warning("%s: skipped %d damaged packets", self._source, self._damaged_packet_count)
        # An AVI's duration is estimated from the file size, so only its frame count reveals a truncation.
        if self._container.format.name == "avi":
            expected_count = self._stream.frames
            is_truncated = end_time_s < MIN_DURATION_FRACTION * self._stream.frames * self._stream.time_base
        else:
            expected_count = self.stated_frame_count
            has_all_packets = self._packet_count >= self._stream.frames > 0
            ends_early = end_time_s + self._frame_interval_s < MIN_DURATION_FRACTION * self._duration_s
            is_truncated = ends_early and not has_all_packets
        if is_truncated:
            log.warning("%s ends after %d of its %d frames", self._source, frame_count, expected_count)
        elif self._demux_error:
            log.warning("%s breaks off after %d frames: %s", self._source, frame_count, self._demux_error)


def _get_duration_s(container: Any, stream: Any) -> float:
    """Return the duration of `stream`, or 0 if it is unknown."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    try:
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        end_time_s = 3600 * hours + 60 * minutes + seconds
    except (KeyError, ValueError):
        # With several streams, the container's duration may be that of a longer audio track.
        end_time_s = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
    return max(0.0, end_time_s - float((stream.start_time or 0) * stream.time_base))


class _DisplayConverter:
    """Converts frames to BGR with square pixels, rotated or mirrored by the first frame's display matrix."""

    def __init__(self, first_frame: Any, pixel_aspect_ratio: Fraction | None, source: Path | StreamSource) -> None:
        self._pixel_aspect_ratio = pixel_aspect_ratio or 1
        self._source = source
        self._reformatter = VideoReformatter()
        # The matrix is 3x3 and row-major. Its linear part is [[a, b], [c, d]].
        display_matrix = first_frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(display_matrix, np.int32)[:5].tolist() if display_matrix else (1, 0, 0, 0, 1)
        self._is_transposed = abs(b) > abs(a)
        axis_scales = (b, c) if self._is_transposed else (d, a)
        self._flipped_axes = [axis for axis, scale in enumerate(axis_scales) if scale < 0]

    def convert_frame(self, frame: Any) -> BgrImage:
        """Return a PyAV `frame` as a player would display it."""
        width = round(frame.width * self._pixel_aspect_ratio)
        check_image_size(width, frame.height, self._source)
        pixels: Any = self._reformatter.reformat(frame, width, format="bgr24", threads=1).to_ndarray()
        image = cv2.transpose(pixels) if self._is_transposed else np.ascontiguousarray(pixels)
        for axis in self._flipped_axes:
            image = cv2.flip(image, axis)
        return image
