"""Parses the sidecar files of a video or an image directory: a TUM trajectory, and the camera's calibration."""

import json
import logging
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from kod_proposals.codecs.camera_info import make_camera_model
from kod_proposals.errors import InputError
from kod_proposals.geometry import CameraModel
from kod_proposals.io.text_tables import read_column_names, read_table_rows
from kod_proposals.sensing.timestamps import MAX_STAMP_S, NS_PER_SECOND
from kod_proposals.sensing.transform_history import RigidTransform, TransformHistory, make_rigid_transform

TRAJECTORY_FRAME_ID = "world"
TUM_HEADER = "timestamp tx ty tz qx qy qz qw"
TUM_COLUMN_COUNT = len(TUM_HEADER.split())
QUATERNION_COLUMN_INDEX = TUM_HEADER.split().index("qx")
log = logging.getLogger(__name__)


class TumTrajectory(NamedTuple):
    """The poses of the camera's optical frame in the fixed frame."""

    samples: list[tuple[int, RigidTransform]]  # Stamps in nanoseconds with their poses, sorted by stamp.
    is_indexed_by_frame: bool  # The header names the first column "frame".

    def to_transform_history(self) -> TransformHistory:
        """Return a history that contains all samples."""
        history = TransformHistory(TRAJECTORY_FRAME_ID, capacity=len(self.samples))
        for stamp_ns, transform in self.samples:
            history.add_sample(stamp_ns, transform)
        return history


def parse_stamp_ns(seconds_text: str) -> int:
    """Convert decimal seconds to nanoseconds without float rounding. Raise `ValueError` if they are not a time."""
    if not abs(float(seconds_text)) < MAX_STAMP_S:  # Also rejects NaN.
        raise ValueError(f"{seconds_text} is not a time in seconds")
    return int(Decimal(seconds_text) * NS_PER_SECOND)


def read_tum_trajectory(path: Path) -> TumTrajectory:
    """Read a trajectory. A malformed line is an error; one that is not a rigid transform is skipped with a warning."""
    column_names = read_column_names(path)
    if len(column_names) == TUM_COLUMN_COUNT and column_names[QUATERNION_COLUMN_INDEX].endswith("w"):
        raise InputError(
            f"{path} has {column_names[QUATERNION_COLUMN_INDEX]} first; a TUM trajectory has '{TUM_HEADER}'"
        )
    samples = []
    invalid_count = 0
    for line_number, cells in read_table_rows(path):
        try:
            if len(cells) != TUM_COLUMN_COUNT:
                raise ValueError(f"it has {len(cells)} fields")
            stamp_ns = parse_stamp_ns(cells[0])
            transform = make_rigid_transform([float(cell) for cell in cells[1:]])
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}, is not '{TUM_HEADER}': {error}") from error
        if transform:
            samples.append((stamp_ns, transform))
        else:
            invalid_count += 1
    if not samples:
        raise InputError(f"{path} holds no pose")
    if invalid_count:
        log.warning("%s: left out %d lines that are not a valid pose", path, invalid_count)
    return TumTrajectory(sorted(samples), is_indexed_by_frame=column_names[:1] == ["frame"])


def read_camera_model(path: Path, default_image_shape: tuple[int, ...], rectified: bool) -> CameraModel:
    """Read a ROS camera file, or a file with fx, fy, cx and cy. `default_image_shape` applies if it has no size."""
    try:
        data = path.read_bytes()
        fields = json.loads(data) if path.suffix.lower() == ".json" else yaml.load(data, yaml.BaseLoader) or {}
        return _parse_camera_fields(fields, default_image_shape, rectified)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"{path} is neither a ROS camera file nor fx, fy, cx and cy: {cause}") from error


def _parse_camera_fields(fields: dict[str, Any], default_image_shape: tuple[int, ...], rectified: bool) -> CameraModel:
    height = int(fields.get("image_height", fields.get("height", default_image_shape[0])))
    width = int(fields.get("image_width", fields.get("width", default_image_shape[1])))
    if "camera_matrix" not in fields:
        camera_matrix = [fields["fx"], 0, fields["cx"], 0, fields["fy"], fields["cy"], 0, 0, 1]
        distortion = fields.get("distortion", [])
    elif rectified:
        camera_matrix = np.reshape(fields["projection_matrix"]["data"], (3, 4))[:, :3].tolist()
        distortion = []
    else:
        camera_matrix = fields["camera_matrix"]["data"]
        distortion = fields["distortion_coefficients"]["data"]
    return make_camera_model((height, width), camera_matrix, distortion, fields.get("distortion_model", ""))
