"""Location accuracy on the six rooms, with and without depth; and a second visit to one of them."""

import json
from functools import partial

import av
import numpy as np
from accuracy import WORKER_COUNT, evaluate_room, fit_held_out_rankers
from common import ROOM_NAMES, BenchmarkContext, print_row
from joblib import Parallel, delayed
from scipy.spatial.transform import Rotation

from kod_proposals.datasets.labels import read_object_names
from kod_proposals.evaluation.map_metrics import compute_location_metrics, compute_revisit_metrics
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
from kod_proposals.geometry import CameraModel, CameraPose, Sensing

METRIC_NAMES = ("found@1x", "found@2x", "copies", "followed", "located", "errors_cover")
DEPTH_UNIT_MM = np.uint16(10)  # Of the values in depth.mkv.


def find_nearest_pose(pose_rows, frame_number):
    """Return the (4, 4) camera pose nearest to a frame. A row is: frame number, x, y, z, qx, qy, qz, qw."""
    row = pose_rows[np.abs(pose_rows[:, 0] - frame_number).argmin()]
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(row[4:]).as_matrix()
    matrix[:3, 3] = row[1:4]
    return matrix


def attach_sensor_data(room_directory, has_depth, shots, labels):
    """Return the input frames with the room's calibration, poses and optionally depth; and the unchanged labels."""
    camera = json.loads((room_directory / "camera.json").read_text())
    camera_matrix = np.array([[camera["fx"], 0, camera["cx"]], [0, camera["fy"], camera["cy"]], [0, 0, 1]])
    camera_model = CameraModel(shots[0].image.shape[:2], camera_matrix, np.zeros(5))
    pose_rows = np.loadtxt(room_directory / "poses.txt")
    shots_with_sensing = []
    with av.open(str(room_directory / "depth.mkv")) as container:
        depth_frames = container.decode(video=0)
        for number, shot in enumerate(shots):
            depth = None
            if has_depth and number % camera["depth_every"] == 0:
                depth = next(depth_frames).to_ndarray() * DEPTH_UNIT_MM
            pose = CameraPose("map", find_nearest_pose(pose_rows, number))
            shots_with_sensing.append(shot._replace(sensing=Sensing("camera", camera_model, depth, pose)))
    return shots_with_sensing, labels


def evaluate_room_with_poses(context: BenchmarkContext, room, has_depth, overrides) -> SequenceEvaluation:
    """Run the pipeline on a room with its sensor data, and evaluate it."""
    transform = partial(attach_sensor_data, context.get_video_path(room).parent, has_depth)
    return evaluate_room(context, f"depth {has_depth}", room, overrides=overrides, transform=transform)


def compute_room_metrics(context: BenchmarkContext, room, has_depth, ranker_override):
    """Return the values of `METRIC_NAMES` on one room."""
    evaluation = evaluate_room_with_poses(context, room, has_depth, [ranker_override])
    positions_path = context.get_video_path(room).with_name("positions.json")
    metrics = evaluation.compute_metrics() | compute_location_metrics(evaluation, positions_path)
    return [metrics.get(name, np.nan) for name in METRIC_NAMES]


def benchmark_locations(context: BenchmarkContext):
    """Print the mean metrics with and without depth, and those of a second visit to an unchanged room."""
    print_row("", *METRIC_NAMES)
    ranker_overrides = fit_held_out_rankers(context)
    for name, has_depth in (("poses and depth", True), ("poses alone", False)):
        rows = Parallel(WORKER_COUNT)(
            delayed(compute_room_metrics)(context, room, has_depth, ranker_overrides[room]) for room in ROOM_NAMES
        )
        print_row(name, *np.nanmean(rows, 0))

    visit_names = ("tum-rpy", "tum-xyz")
    overrides = [f"store={context.scratch_directory / 'store'}", ranker_overrides["tum-rpy"]]
    first, second = (evaluate_room_with_poses(context, room, True, overrides) for room in visit_names)
    object_names = [read_object_names(context.get_video_path(room).parent) for room in visit_names]
    change_count = sum(event["event"] in ("appeared", "moved", "gone") for event in second.run.events)
    print_row("a second visit", compute_revisit_metrics(first, second, object_names), f"{change_count} changes")
