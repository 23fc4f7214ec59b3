"""The demo's two visits produce the scripted changes, and their depth and poses are consistent."""

import json
import math

import numpy as np

from kod_proposals.demo.visits import PROP_POSES_BY_DAY, render_visit_frames

MAX_POSITION_ERROR_M = 0.12
MAX_FLOOR_HEIGHT_ERROR_M = 0.015


def test_second_day_reports_exactly_the_scripted_changes(visits_directory):
    first_poses = PROP_POSES_BY_DAY[1]
    second_poses = PROP_POSES_BY_DAY[2]
    expected_changes = {
        "appeared": {"from": None, "to": second_poses["model kit"]},
        "gone": {"from": first_poses["cat food"], "to": None},
        "moved": {"from": first_poses["coffee"], "to": second_poses["coffee"]},
    }
    changes = json.loads((visits_directory / "day2/changes.json").read_bytes())["changes"]
    assert sorted(change["change"] for change in changes) == list(expected_changes)
    for change in changes:
        for key, expected_pose in expected_changes[change["change"]].items():
            if expected_pose is None:
                assert change[key] is None
            else:
                assert math.dist(change[key][:2], expected_pose[:2]) < MAX_POSITION_ERROR_M


def test_floor_is_at_zero_height_from_every_pose():
    floor_row = 478
    columns = np.arange(0, 640, 8)
    pixel_centres = np.column_stack([columns, np.full(len(columns), floor_row)]) + 0.5
    for shot in list(render_visit_frames(day=1, duration_s=1.6))[::5]:
        sensing = shot.sensing
        rays = sensing.lens.unproject_points(pixel_centres, sensing.depth.shape)
        points = rays * sensing.depth[floor_row, columns, None]
        heights_m = points @ sensing.pose.matrix[2, :3] + sensing.pose.matrix[2, 3]
        assert abs(np.median(heights_m)) < MAX_FLOOR_HEIGHT_ERROR_M
