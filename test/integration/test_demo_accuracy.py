"""Accuracy floors on the props of the built-in demo scene. They need no external data.

The floors leave a wide margin, so that a retrained network passes and a broken stage does not. When they were set,
every prop was tracked on all frames, with a mean IoU from 0.83, a rank up to 2 and a position error up to 0.06 m.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
import pytest

from kod_proposals.core.boxes import iou
from kod_proposals.demo.props import draw_prop, make_props
from kod_proposals.demo.visits import PROP_POSES_BY_DAY, render_visit_frames
from kod_proposals.results.run_reader import read_run_results

BACKGROUND_DEPTH_M = 100
MATCH_IOU_THRESHOLD = 0.5
MIN_TRACKED_FRACTION = 0.7
MIN_MEAN_IOU = 0.7
MAX_RANK = 8
MAX_POSITION_ERROR_M = 0.12  # A location is on the visible surface, about 0.07 m from the prop's axis.
PROP_CASES = [(day, name) for day, poses in PROP_POSES_BY_DAY.items() for name in poses]


class PropMatch(NamedTuple):
    """The candidate whose track best overlaps a prop."""

    rank: int  # From 1.
    ious: np.ndarray  # One for each frame that shows the untruncated prop; 0 where the candidate has no box.
    position_error_m: float  # Horizontal, to the axis of the prop.


def compute_true_boxes(sensor_data, prop, prop_pose):
    """Return the prop's box by frame number, for the frames in which it does not touch the image border."""
    boxes = {}
    for frame_number, sensing in enumerate(sensor_data):
        depth = np.full(sensing.depth.shape, BACKGROUND_DEPTH_M, np.float32)
        draw_prop(np.zeros((*depth.shape, 3), np.uint8), depth, sensing.lens, sensing.pose.matrix, prop, prop_pose)
        mask = (depth < BACKGROUND_DEPTH_M).view(np.uint8)
        if 0 < mask.sum() == mask[1:-1, 1:-1].sum():
            boxes[frame_number] = cv2.boundingRect(mask)
    return boxes


def compute_track_ious(track, true_boxes):
    return np.array([iou(box, track[number]).item() if number in track else 0 for number, box in true_boxes.items()])


def match_prop(results, true_boxes, true_xy):
    ious = [compute_track_ious(results.tracks.get(record["id"], {}), true_boxes) for record in results.candidates]
    index = int(np.sum(ious, 1).argmax())
    location = results.candidates[index]["location"]
    return PropMatch(index + 1, ious[index], math.dist(location["position"][:2], true_xy) if location else math.inf)


@pytest.fixture(scope="module")
def prop_matches(visits_directory, visit_duration_s):
    """The `PropMatch` of each of `PROP_CASES`."""
    props = make_props()
    matches = {}
    for day, prop_poses in PROP_POSES_BY_DAY.items():
        results = read_run_results(visits_directory / f"day{day}")
        sensor_data = [shot.sensing for shot in render_visit_frames(day, visit_duration_s)]
        for name, prop_pose in prop_poses.items():
            true_boxes = compute_true_boxes(sensor_data, props[name], prop_pose)
            assert len(true_boxes) >= 5
            matches[day, name] = match_prop(results, true_boxes, prop_pose[:2])
    return matches


@pytest.mark.parametrize(("day", "name"), PROP_CASES)
def test_prop_is_tracked_under_one_id(prop_matches, day, name):
    assert (prop_matches[day, name].ious > MATCH_IOU_THRESHOLD).mean() >= MIN_TRACKED_FRACTION


@pytest.mark.parametrize(("day", "name"), PROP_CASES)
def test_tracked_boxes_fit_the_prop(prop_matches, day, name):
    ious = prop_matches[day, name].ious
    assert ious[ious > 0].mean() >= MIN_MEAN_IOU


@pytest.mark.parametrize(("day", "name"), PROP_CASES)
def test_prop_ranks_near_the_top(prop_matches, day, name):
    assert prop_matches[day, name].rank <= MAX_RANK


@pytest.mark.parametrize(("day", "name"), PROP_CASES)
def test_prop_is_located(prop_matches, day, name):
    assert prop_matches[day, name].position_error_m <= MAX_POSITION_ERROR_M
