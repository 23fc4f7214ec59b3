"""The tracker on synthetic scenes whose true boxes are known."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers.synthetic_images import IMAGE_SIZE_PX, draw_ellipses, make_background, render_panning_frames

from kod_proposals.core.boxes import clip_boxes, iou, warp_boxes
from kod_proposals.geometry import CameraModel, CameraPose, Sensing
from kod_proposals.io.recording import Shot
from kod_proposals.masks import to_region
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposals import Proposals
from kod_proposals.sensing.frames import Framer
from kod_proposals.tracking.tracker import Tracker

DEFAULT_PARAMETERS = load_parameters().tracker
PAPER_PARAMETERS = load_parameters("paper").tracker
FRAME_INTERVAL_NS = 33_000_000
RED_BGR = (30, 30, 220)
BOXES = [(180, 90, 60, 40), (250, 150, 40, 70)]
SCENE = draw_ellipses(make_background(), BOXES)

for_each_preset = pytest.mark.parametrize(
    "parameters", [DEFAULT_PARAMETERS, PAPER_PARAMETERS], ids=["default", "paper"]
)


def render_pan(offsets, scene=SCENE, boxes=BOXES, rate_hz=30):
    """Return the input frames of a camera at these (x, y) offsets in `scene`, and the true boxes in each frame."""
    shots, true_boxes = zip(*render_panning_frames(scene, boxes, offsets, rate_hz), strict=True)
    return shots, true_boxes


def render_moving_ellipse(boxes):
    """Return the input frames of a static camera, with one ellipse that takes each of `boxes` in turn."""
    background = make_background(*IMAGE_SIZE_PX)
    return [Shot(draw_ellipses(background.copy(), [box]), k * FRAME_INTERVAL_NS) for k, box in enumerate(boxes)]


def run_tracker(parameters, shots, boxes_by_frame, lag_frames=0):
    """Return each frame's tracks. `boxes_by_frame` are proposed `lag_frames` after the frame that they belong to."""
    framer = Framer(0)
    tracker = Tracker(parameters)
    results = []
    for number, shot in enumerate(shots):
        proposal_frame = number - lag_frames
        if proposal_frame in boxes_by_frame:
            boxes = boxes_by_frame[proposal_frame]
            tracker.accept(proposal_frame, Proposals.from_boxes(boxes, [0.9] * len(boxes)))
        results.append(tracker.update(framer.update(*shot)))
    return results


@for_each_preset
@pytest.mark.parametrize(("step_px", "rate_hz"), [(4, 30), (55, 5)])
def test_follows_a_panning_camera_from_one_proposal(parameters, step_px, rate_hz):
    shots, true_boxes = render_pan([(x, x // 4) for x in range(0, 170, step_px)], rate_hz=rate_hz)
    tracks = run_tracker(parameters, shots, {0: true_boxes[0]})[-1]
    assert tracks.ids.tolist() == [0, 1]
    assert (iou(tracks.boxes, true_boxes[-1]).diagonal() > 0.8).all()
    assert (tracks.get_feature("confidence") > 0.8).all()
    assert (tracks.get_feature("backward_overlap") > 0.85).all()


def test_level_set_follows_an_object_that_moves_and_deforms():
    true_boxes = [(50 + 3 * k, 80, 50 + k, 70 - k) for k in range(25)]
    tracks = run_tracker(PAPER_PARAMETERS, render_moving_ellipse(true_boxes), {0: true_boxes[:1]})[-1]
    assert iou(tracks.boxes, true_boxes[-1]) > 0.85


def test_late_proposals_are_propagated_to_the_current_frame():
    shots, true_boxes = render_pan([(12 * k, 0) for k in range(8)])
    tracks = run_tracker(DEFAULT_PARAMETERS, shots, {1: true_boxes[1]}, lag_frames=6)[-1]
    assert (iou(tracks.boxes, true_boxes[-1]).diagonal() > 0.85).all()


def test_proposal_corrects_its_track_and_starts_no_duplicate():
    shots, true_boxes = render_pan([(0, 0)] * 6)
    boxes_by_frame = {k: true_boxes[k][:1] for k in range(1, 6)}
    boxes_by_frame[0] = [(190, 94, 60, 40)]
    results = run_tracker(DEFAULT_PARAMETERS, shots, boxes_by_frame)
    assert results[-1].ids.tolist() == [0]
    assert iou(results[-1].boxes, BOXES[0]) > 0.9 > iou(results[0].boxes, BOXES[0])


def test_adjacent_identical_objects_keep_their_ids():
    boxes = [(180, 90, 50, 60), (229, 90, 50, 60)]
    scene = draw_ellipses(make_background(), boxes, [RED_BGR] * 2)
    shots, true_boxes = render_pan([(5 * k, 0) for k in range(30)], scene, boxes)
    # Later proposals come in reverse order, so that matching by order would swap the ids.
    boxes_by_frame = {k: true_boxes[k][::-1] for k in range(3, 30, 3)}
    boxes_by_frame[0] = true_boxes[0]
    tracks = run_tracker(DEFAULT_PARAMETERS, shots, boxes_by_frame)[-1]
    assert tracks.ids.tolist() == [0, 1]
    assert (iou(tracks.boxes, true_boxes[-1]).diagonal() > 0.8).all()


def test_track_survives_blur_and_a_brief_occlusion():
    shots, true_boxes = render_pan([(3 * k, 0) for k in range(20)])
    for shot in shots[4:8]:
        shot.image[:] = cv2.blur(shot.image, (15, 3))
    for shot in shots[10:14]:
        shot.image[80:140, 130:220] = 90
    tracks = run_tracker(DEFAULT_PARAMETERS, shots, {0: true_boxes[0][:1], 16: true_boxes[16][:1]})[-1]
    assert tracks.ids.tolist() == [0]
    assert iou(tracks.boxes, true_boxes[-1][0]) > 0.7


def test_duplicate_tracks_merge_into_the_older_one():
    shots, _ = render_pan([(0, 0)] * 3)
    results = run_tracker(PAPER_PARAMETERS, shots, {0: [BOXES[0], (181, 91, 59, 40)]})
    assert [tracks.ids.tolist() for tracks in results] == [[0, 1], [0], [0]]


def test_thin_proposal_starts_no_track():
    shots, _ = render_pan([(0, 0)] * 3)
    results = run_tracker(PAPER_PARAMETERS, shots, {0: [BOXES[0], (20, 20, 9, 80)]})
    assert [tracks.ids.tolist() for tracks in results] == [[0], [0], [0]]


@pytest.mark.parametrize(
    ("overrides", "expected_track_count"),
    [
        ({}, 1),
        ({"min_confidence": 1}, 0),
        ({"min_backward_overlap": 1}, 0),
        ({"max_area": 0.01}, 0),
        ({"max_speed": 0}, 0),
    ],
    ids=str,
)
def test_each_consistency_check_can_end_a_track(overrides, expected_track_count):
    true_boxes = [(50 + 6 * k, 80, 50, 70 - 4 * k) for k in range(4)]
    parameters = replace(PAPER_PARAMETERS, **overrides)
    tracks = run_tracker(parameters, render_moving_ellipse(true_boxes), {0: true_boxes[:1]})[-1]
    assert len(tracks) == expected_track_count


def test_track_ends_when_it_leaves_the_image():
    shots, _ = render_pan([(20 * k, 0) for k in range(14)])
    assert run_tracker(DEFAULT_PARAMETERS, shots, {0: BOXES})[-1].ids.tolist() == [1]


@pytest.fixture
def framer():
    return Framer(0)


@pytest.fixture
def tracker(framer):
    """A tracker that has started the tracks 0 and 1 on frame 0."""
    (shot,), _ = render_pan([(0, 0)])
    tracker = Tracker(DEFAULT_PARAMETERS)
    tracker.accept(0, Proposals.from_boxes(BOXES, [1, 1]))
    tracker.update(framer.update(*shot))
    return tracker


def test_end_tracks_ends_known_ids_and_ignores_others(framer, tracker):
    shots, _ = render_pan([(0, 0), (20, 0)])
    tracker.end_tracks([0, 99])
    assert tracker.update(framer.update(*shots[1])).ids.tolist() == [1]


def test_change_of_image_size_ends_all_tracks_and_keeps_the_new_frames_proposals(framer, tracker):
    tracker.accept(1, Proposals.from_boxes(BOXES[:1], [1]))
    assert tracker.update(framer.update(SCENE[:300, :400], 0)).ids.tolist() == [2]


@for_each_preset
def test_degenerate_boxes_give_finite_tracks_inside_the_image(parameters):
    boxes = [
        (-30, -30, 60, 60),
        (300, 220, 90, 90),
        (5, 5, 0, 0),
        (np.nan, 0, 20, 20),
        (-1e4, 0, 3e4, 20),
        (9e3, 0, 9, 9),
    ]
    shots, _ = render_pan([(0, 0), (9, 9)])
    for tracks in run_tracker(parameters, shots, {0: boxes}):
        assert np.isfinite(tracks.features).all()
        assert (tracks.boxes[:, :2] >= 0).all()
        assert (tracks.boxes[:, :2] + tracks.boxes[:, 2:] <= np.add(IMAGE_SIZE_PX, 1e-6)).all()


def test_regions_move_on_every_frame_and_features_change_only_on_key_frames():
    shots, true_boxes = render_pan([(6 * k, 0) for k in range(7)])
    framer = Framer(0.2)
    tracker = Tracker(DEFAULT_PARAMETERS)
    tracker.accept(0, Proposals.from_boxes(BOXES, [1, 1]))
    results = [tracker.update(framer.update(*shot)) for shot in shots]
    assert [np.array_equal(tracks.features, results[0].features) for tracks in results] == [True] * 6 + [False]
    for tracks, boxes in zip(results, true_boxes, strict=True):
        assert (iou(tracks.boxes, boxes).diagonal() > 0.85).all()
    assert (results[-1].get_feature("backward_overlap") > 0.85).all()


def compute_segmentation_iou(parameters, image, true_mask, depth):
    """Return the IoU with `true_mask` of a track that starts from its bounding box, after ten frames."""
    framer = Framer(0)
    tracker = Tracker(parameters)
    tracker.accept(0, Proposals.from_boxes([(100, 70, 100, 100)], [1]))
    for _ in range(10):
        tracks = tracker.update(framer.update(image, 0, sensing=Sensing(depth=depth)))
    mask = to_region(tracks.masks[0], tracks.boxes[0], (0, 0, *IMAGE_SIZE_PX)) > 0
    return (mask & true_mask).sum() / (mask | true_mask).sum()


@pytest.mark.parametrize("cue", ["colour", "depth in millimetres", "depth in metres"])
def test_contour_converges_to_the_object(cue):
    corners = np.array([(150, 68), (202, 120), (150, 172), (98, 120)])
    true_mask = cv2.fillPoly(np.zeros(IMAGE_SIZE_PX[::-1], np.uint8), [corners], 1) > 0
    image = make_background(*IMAGE_SIZE_PX)
    depth = None
    if cue == "colour":
        image[true_mask] = RED_BGR
    else:
        depth = np.where(true_mask, 900, 1500).astype(np.uint16)[::2, ::2]
    if cue == "depth in metres":
        depth = np.where(np.eye(*depth.shape), np.nan, depth / 1000).astype(np.float32)
    baseline_iou = compute_segmentation_iou(replace(DEFAULT_PARAMETERS, segmentation_steps=0), image, true_mask, depth)
    assert compute_segmentation_iou(DEFAULT_PARAMETERS, image, true_mask, depth) > baseline_iou + 0.1


def test_object_that_enters_the_image_keeps_the_id_of_its_first_truncated_track():
    boxes = [(300, 90, 90, 60)]
    scene = draw_ellipses(make_background(), boxes)
    shots, true_boxes = render_pan([(0, 0), (40, 0), (80, 0)], scene, boxes, rate_hz=5)
    boxes_by_frame = {k: clip_boxes(true_boxes[k], *IMAGE_SIZE_PX) for k in range(len(shots))}
    tracks = run_tracker(DEFAULT_PARAMETERS, shots, boxes_by_frame)[-1]
    assert tracks.ids.tolist() == [0]
    assert iou(tracks.boxes, true_boxes[-1]) > 0.8


def make_rolled_pose(angle_degrees):
    matrix = np.eye(4)
    matrix[:3, :3], _ = cv2.Rodrigues(np.radians([0, 0, angle_degrees]))
    return CameraPose("map", matrix)


def compute_ious_after_roll(true_angles_degrees, reported_angles_degrees=None):
    """Return each object's best IoU with a track after the camera has rolled. Its poses give the reported angles."""
    camera_matrix = np.array([[260, 0, 160], [0, 260, 120], [0, 0, 1.0]])
    camera_model = CameraModel(IMAGE_SIZE_PX[::-1], camera_matrix, np.zeros(5))
    boxes = np.array([(390, 185, 36, 36), (495, 170, 36, 36)], float)
    scene = draw_ellipses(make_background(), boxes)
    framer = Framer(0)
    tracker = Tracker(DEFAULT_PARAMETERS)
    for number, angle in enumerate(true_angles_degrees):
        scene_to_image = cv2.getRotationMatrix2D((450, 200), angle, 1) - [(0, 0, 290), (0, 0, 80)]
        true_boxes = warp_boxes(boxes, scene_to_image)
        if number == 0:
            tracker.accept(0, Proposals.from_boxes(true_boxes, [1, 1]))
        pose = make_rolled_pose(reported_angles_degrees[number]) if reported_angles_degrees else None
        image = cv2.warpAffine(scene, scene_to_image, IMAGE_SIZE_PX)
        tracks = tracker.update(framer.update(image, number * 10**8, sensing=Sensing(lens=camera_model, pose=pose)))
    return iou(true_boxes, tracks.boxes).max(1, initial=0)


def test_camera_poses_keep_tracks_through_a_rotation_too_fast_for_optical_flow():
    angles = [0, 40, 80]
    assert compute_ious_after_roll(angles, angles).min() > 0.7 > compute_ious_after_roll(angles).min()


def test_wrong_camera_poses_have_no_effect():
    angles = [0, 3, 6]
    assert compute_ious_after_roll(angles, [0, -25, np.nan]).tolist() == compute_ious_after_roll(angles).tolist()
