"""Writes video files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

import av

from kod_proposals.core.array_types import BgrImage
from kod_proposals.core.atomic_write import make_file_signature, open_spooled_output
from kod_proposals.errors import InputError


class VideoFormat(NamedTuple):
    """FFmpeg's names for the parts of a file format."""

    container: str
    codec: str
    pixel_format: str


VIDEO_FORMATS_BY_SUFFIX = {
    ".mp4": VideoFormat("mp4", "mpeg4", "yuv420p"),
    ".mkv": VideoFormat("matroska", "mpeg4", "yuv420p"),
    ".avi": VideoFormat("avi", "mjpeg", "yuvj420p"),
}
ENCODER_OPTIONS = {"qmin": "3", "qmax": "3", "threads": "1"}
RATE_ESTIMATION_FRAME_COUNT = 10
DEFAULT_FRAME_RATE_HZ = 30
MAX_FRAME_RATE_DENOMINATOR = 50


class VideoWriter:
    """Writes a video with the size of its first frame and the mean rate of its first few.

    The file is created by `close`. It replaces only a video that the same `command` wrote.
    """

    def __init__(self, path: Path, command: str = "run") -> None:
        if path.suffix.lower() not in VIDEO_FORMATS_BY_SUFFIX:
            raise InputError(f"{path} cannot be written as a video; use {', '.join(VIDEO_FORMATS_BY_SUFFIX)}")
        self._path = path
        self._format = VIDEO_FORMATS_BY_SUFFIX[path.suffix.lower()]
        self._signature = make_file_signature(command)
        self._exit_stack = ExitStack()
        self._spool_file = self._exit_stack.enter_context(open_spooled_output(path, self._signature))
        self._buffered_frames: list[tuple[BgrImage, float]] = []  # Images and times, until the rate is known.
        self._container: Any = None

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Close the video or, after an exception, discard it and leave an existing file unchanged."""
        if error_type is None:
            self.close()
        else:
            self._discard_output()
            self._exit_stack.__exit__(error_type, error, traceback)

    def write(self, image: BgrImage, time_s: float) -> None:
        """Append `image`. `time_s` is used only to estimate the constant frame rate."""
        with self._handle_ffmpeg_errors():
            if self._container:
                self._encode_image(image)
            else:
                self._buffered_frames.append((image, time_s))
                if len(self._buffered_frames) == RATE_ESTIMATION_FRAME_COUNT:
                    self._start_encoding()

    def close(self) -> None:
        """Flush the encoder and create the file."""
        with self._exit_stack, self._handle_ffmpeg_errors():
            if self._buffered_frames:
                self._start_encoding()
            if self._container:
                self._encode_image(None)
                self._container.close()
                self._container = None

    @contextmanager
    def _handle_ffmpeg_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            self._discard_output()
            with self._exit_stack:  # The exception makes `open_spooled_output` drop the spooled data.
                raise InputError(f"{self._path} cannot be written: {error.strerror}") from error

    def _discard_output(self) -> None:
        if self._container:
            with suppress(av.FFmpegError):
                self._container.close()
        self._container = None
        self._buffered_frames = []

    def _start_encoding(self) -> None:
        """Open the container, and encode the buffered frames."""
        images = [image for image, _ in self._buffered_frames]
        frame_rate_hz = _estimate_frame_rate([time_s for _, time_s in self._buffered_frames])
        self._buffered_frames = []
        height, width = images[0].shape[:2]
        # With a Python file object instead of a path, PyAV prints a traceback for each failed write.
        spool_path = f"/dev/fd/{self._spool_file.fileno()}"
        self._container = av.open(spool_path, "w", self._format.container)
        self._container.metadata["comment"] = self._signature
        self._container.add_stream(
            self._format.codec,
            frame_rate_hz,
            ENCODER_OPTIONS,
            width=width,
            height=height,
            pix_fmt=self._format.pixel_format,
        )
        for image in images:
            self._encode_image(image)

    def _encode_image(self, image: BgrImage | None) -> None:
        """Encode and write `image`. None flushes the encoder."""
        frame = None if image is None else av.VideoFrame.from_ndarray(image, format="bgr24")
        self._container.mux(self._container.streams[0].encode(frame))


def _estimate_frame_rate(times_s: list[float]) -> Fraction:
    duration_s = times_s[-1] - times_s[0]
    frame_rate_hz = (len(times_s) - 1) / duration_s if duration_s > 0 else DEFAULT_FRAME_RATE_HZ
    return Fraction(frame_rate_hz).limit_denominator(MAX_FRAME_RATE_DENOMINATOR)
