"""Attaches calibration, depth and poses from sidecar files to the frames of a video or an image directory."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kod_proposals.codecs.ros_depth import DEPTH_SYNC_TOLERANCE_NS
from kod_proposals.core.paths import expand_user_path
from kod_proposals.errors import InputError
from kod_proposals.geometry import has_same_aspect_ratio
from kod_proposals.io.recording import InputOptions, Recording, Shot, StreamSource
from kod_proposals.io.tum_trajectory import TumTrajectory, read_camera_model, read_tum_trajectory
from kod_proposals.sensing.synchroniser import LazyDepthImage, SensorSynchroniser
from kod_proposals.sensing.timestamps import NS_PER_SECOND
from kod_proposals.sensing.transform_buffer import TransformBuffer

TRAJECTORY_EXTENSIONS = ("tum", "trajectory.txt")
TRAJECTORY_FILE_NAMES = ("trajectory.txt", "groundtruth.txt")
CALIBRATION_FILE_NAMES = ("camera.yaml", "camera.yml", "camera.json")  # Also used as extensions.
CAMERA_FRAME_ID = "camera"
UNIX_TIME_THRESHOLD_NS = 10**6 * NS_PER_SECOND  # A larger stamp is not relative to the start of a video.
MIN_POSE_FRACTION = 0.9  # A trajectory that covers a smaller fraction of the frames causes a warning.
log = logging.getLogger(__name__)


class SidecarFiles(NamedTuple):
    """The sidecar files of one input."""

    trajectory_path: Path | None
    calibration_path: Path | None


def find_sidecar_files(source: Path | StreamSource, options: InputOptions) -> SidecarFiles:
    """Return the files that `options` names, or else those named after `source`, or else those inside it."""
    return SidecarFiles(
        _find_sidecar_file(source, options.poses, TRAJECTORY_EXTENSIONS, TRAJECTORY_FILE_NAMES),
        _find_sidecar_file(source, options.calibration, CALIBRATION_FILE_NAMES, CALIBRATION_FILE_NAMES),
    )


def attach_sidecar_data(
    source: Path | StreamSource,
    recording: Recording,
    options: InputOptions,
    depth_images: Sequence[LazyDepthImage] = (),
) -> Recording:
    """Return `recording` with sensor data in its frames, or unchanged if there is no calibration.

    `depth_images` must be sorted by stamp.
    """
    trajectory_path, calibration_path = find_sidecar_files(source, options)
    if not calibration_path:
        if trajectory_path or depth_images:
            unused_input = trajectory_path or "depth"
            log.warning("%s is not used without the camera's calibration: give --calibration", unused_input)
        return recording
    shots = _synchronise_frames(recording, trajectory_path, calibration_path, deque(depth_images), options.rectified)
    return Recording(shots, recording.frame_count)


def _find_sidecar_file(
    source: Path | StreamSource, explicit_path: str | Path | None, extensions: Sequence[str], file_names: Sequence[str]
) -> Path | None:
    if explicit_path:
        return expand_user_path(explicit_path)
    if isinstance(source, StreamSource):
        return None
    stem = source.resolve() if source.is_dir() else source.with_suffix("")
    sibling_paths = [Path(f"{stem}.{extension}") for extension in extensions]
    child_paths = [source / file_name for file_name in file_names]
    return next((path for path in sibling_paths + child_paths if path.is_file()), None)


def _synchronise_frames(
    recording: Recording,
    trajectory_path: Path | None,
    calibration_path: Path,
    depth_images: deque[LazyDepthImage],
    rectified: bool,
) -> Iterator[Shot]:
    transform_buffer = TransformBuffer()
    synchroniser = SensorSynchroniser(transform_buffer)
    pose_stamps_by_frame: dict[int, int] | None = None
    frame_count = 0
    pose_count = 0
    for number, shot in recording.enumerate_frames():
        if frame_count == 0:  # The files are interpreted with the first frame's shape and stamp.
            synchroniser.camera_model = read_camera_model(calibration_path, shot.image.shape, rectified)
            _check_aspect_ratio(calibration_path, synchroniser.camera_model.image_shape, shot.image.shape)
            if trajectory_path:
                trajectory = read_tum_trajectory(trajectory_path)
                transform_buffer.set_trajectory(trajectory.to_transform_history())
                pose_stamps_by_frame = _index_stamps(trajectory, trajectory_path, shot.stamp, recording.frame_count)
        while depth_images and depth_images[0].stamp_ns <= shot.stamp + DEPTH_SYNC_TOLERANCE_NS:
            synchroniser.add_depth_image(depth_images.popleft())
        frame = synchroniser.add_frame(number, shot.stamp, shot.image.shape, CAMERA_FRAME_ID, shot.stamp)
        synchroniser.discard_frame(frame)
        sensing = frame.sensing
        if pose_stamps_by_frame is not None:
            stamp_ns = pose_stamps_by_frame.get(number)
            pose = None if stamp_ns is None else transform_buffer.look_up_pose(CAMERA_FRAME_ID, stamp_ns).pose
            sensing = sensing._replace(pose=pose)
        frame_count += 1
        if sensing.pose is not None:
            pose_count += 1
        yield shot._replace(sensing=sensing)
    if trajectory_path and pose_count < MIN_POSE_FRACTION * frame_count:
        log.warning("%s has poses for only %d of the %d frames", trajectory_path, pose_count, frame_count)
    if problem := synchroniser.get_problems(min_miss_count=frame_count).get("depth"):
        log.warning("frames go without depth: %s", problem)


def _check_aspect_ratio(path: Path, calibrated_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> None:
    if not has_same_aspect_ratio(calibrated_shape, image_shape):
        raise InputError(
            f"{path} is for {calibrated_shape[1]}x{calibrated_shape[0]} images, "
            f"whose aspect ratio differs from the input's {image_shape[1]}x{image_shape[0]}"
        )


def _index_stamps(
    trajectory: TumTrajectory, path: Path, first_frame_stamp_ns: int, frame_count: int | None
) -> dict[int, int] | None:
    """Return the trajectory's stamps by frame number, or None if the trajectory is on the frames' clock."""
    stamps_ns = [stamp_ns for stamp_ns, _ in trajectory.samples]
    if trajectory.is_indexed_by_frame:
        return {stamp_ns // NS_PER_SECOND: stamp_ns for stamp_ns in stamps_ns}
    has_different_clock = (stamps_ns[0] > UNIX_TIME_THRESHOLD_NS) != (first_frame_stamp_ns > UNIX_TIME_THRESHOLD_NS)
    has_integer_times = all(stamp_ns % NS_PER_SECOND == 0 for stamp_ns in stamps_ns)
    if len(stamps_ns) == frame_count and (has_different_clock or has_integer_times):
        return dict(enumerate(stamps_ns))
    if has_different_clock:
        raise InputError(
            f"{path} starts at {stamps_ns[0] / NS_PER_SECOND:.3f} s "
            f"and the frames at {first_frame_stamp_ns / NS_PER_SECOND:.3f} s: "
            "give its times on the frames' clock, or one line for each frame"
        )
    return None
