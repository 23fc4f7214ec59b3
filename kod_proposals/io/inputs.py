"""Opens any input: a video, a directory of images, a bag, a webcam or a stream."""

from itertools import chain
from pathlib import Path

from kod_proposals.codecs.image import IMAGE_SUFFIXES
from kod_proposals.errors import InputError
from kod_proposals.io.image_directory import open_image_directory
from kod_proposals.io.recording import InputOptions, Recording, StreamSource, is_bag_file
from kod_proposals.io.sidecar_files import attach_sidecar_data, find_sidecar_files


def open_input(source: Path | StreamSource, reading: InputOptions | None = None) -> Recording:
    """Open `source` with the input options `reading`. Raise `InputError` if it has no readable frame."""
    recording = _open_recording(source, reading or InputOptions())
    first_shot = next(recording.shots, None)
    if first_shot is None:
        raise InputError(f"{source} holds no readable frame")
    return Recording(chain([first_shot], recording.shots), recording.frame_count, recording.camera_names)


def list_input_files(source: Path | StreamSource, options: InputOptions) -> list[Path]:
    """Return all files that the frames of `source` depend on, including its sidecar files."""
    if isinstance(source, StreamSource):
        return []
    files = sorted([*source.iterdir(), *source.glob("rgb/*"), *source.glob("depth/*")]) if source.is_dir() else [source]
    if not _is_bag(source):
        files.extend(file for file in find_sidecar_files(source, options) if file)
    return files


def _open_recording(source: Path | StreamSource, options: InputOptions) -> Recording:
    if isinstance(source, Path):
        if not source.exists():
            raise InputError(f"{source} does not exist")
        if source.is_file() and not source.stat().st_size:
            raise InputError(f"{source} is empty")
        if _is_bag(source):
            from kod_proposals.io.bag.reader import open_bag

            return open_bag(source, options)
        if source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES:
            return open_image_directory(source, options)
    from kod_proposals.io.video_reader import open_video

    return attach_sidecar_data(source, open_video(source), options)


def _is_bag(path: Path) -> bool:
    entries = path.iterdir() if path.is_dir() else [path]
    return any(map(is_bag_file, entries))
