"""Synthetic tracks of objects on a long wall, to test the consolidator without the earlier stages."""

from contextlib import closing

import numpy as np

from helpers.synthetic_images import IMAGE_SIZE_PX, make_background
from kod_proposals.consolidator import Consolidator
from kod_proposals.geometry import CameraModel, CameraPose, Sensing
from kod_proposals.masks import DEFAULT_MASK
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.sensing.frames import Frame
from kod_proposals.tracking.tracks import APPEARANCE_DIM, Tracks

FRAME_RATE_HZ = 10
WALL_IMAGE = make_background(4000, IMAGE_SIZE_PX[1])
WALL_PERIOD_PX = 3600
# The values of REGION_FEATURE_NAMES for a typical object.
TYPICAL_REGION_FEATURES = [4.11, 4.01, 0.07, 0.47, 0.84, 0.09, 0.97, 3.75, 0.76, 0.72, 0.87]
SHELF_BOXES = [(30, 40, 40, 50), (120, 150, 50, 40), (200, 30, 40, 40), (250, 140, 40, 60), (110, 60, 30, 30)]


def make_appearance(seed):
    """Return a random (APPEARANCE_DIM,) unit vector."""
    vector = np.random.default_rng(seed).normal(size=APPEARANCE_DIM)
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def make_similar_appearance(appearance, similarity):
    """Return a unit vector whose dot product with the unit vector `appearance` is `similarity`."""
    direction = np.random.default_rng(12345).normal(size=APPEARANCE_DIM)
    direction -= (direction @ appearance) * appearance
    direction /= np.linalg.norm(direction)
    return (similarity * appearance + np.sqrt(1 - similarity**2) * direction).astype(np.float32)


def make_shelf_objects(x, appearance_seeds, score=0.75):
    """Return up to five (box, appearance seed, score) objects in the view whose left edge is at `x`."""
    return [
        ((x + left, top, width, height), seed, score)
        for (left, top, width, height), seed in zip(SHELF_BOXES, appearance_seeds, strict=False)
    ]


def make_shelf_row(shelf_count, spacing_px, first_seed=0):
    """Return the objects of `shelf_count` full shelves, `spacing_px` apart. All objects differ in appearance."""
    objects = []
    for index in range(shelf_count):
        seed = first_seed + len(objects)
        objects += make_shelf_objects(spacing_px * index, range(seed, seed + len(SHELF_BOXES)))
    return objects


def _make_tracks(ids, boxes, scores, appearances):
    count = len(ids)
    features = np.column_stack([np.tile(TYPICAL_REGION_FEATURES, (count, 1)), scores, scores]).astype(np.float32)
    masks = np.tile(DEFAULT_MASK, (count, 1, 1))
    appearances = np.array(appearances, np.float32).reshape(-1, APPEARANCE_DIM)
    return Tracks(ids, boxes, masks, features, appearances, np.ones(count, bool))


def _make_key_frame(number, image, **fields):
    return Frame(number, number * 10**9 // FRAME_RATE_HZ, number / FRAME_RATE_HZ, image, image, True, **fields)


def record_static_scene(store_path, image, depth, boxes, appearances, frame_count, x_m=0, allow_people=True):
    """Run a consolidator on one RGB-D frame from a camera at `x_m` in the map. Return the id of each of `boxes`."""
    intrinsics = np.array([[300, 0, IMAGE_SIZE_PX[0] / 2], [0, 300, IMAGE_SIZE_PX[1] / 2], [0, 0, 1]])
    camera_model = CameraModel(IMAGE_SIZE_PX[::-1], intrinsics, np.zeros(5))
    pose_matrix = np.array([[1, 0, 0, x_m], [0, 0, 1, 0], [0, -1, 0, 1], [0, 0, 0, 1]], float)
    sensing = Sensing("camera", camera_model, depth, CameraPose("map", pose_matrix))
    scores = np.full(len(boxes), 0.75)
    tracks = _make_tracks(np.arange(len(boxes)), np.array(boxes, float), scores, appearances)
    parameters = ConsolidatorParameters(store=str(store_path), query_delay=0.5, allow_people=allow_people)
    with closing(Consolidator(parameters)) as consolidator:
        for frame_number in range(frame_count):
            frame = _make_key_frame(frame_number, image, is_static=True, sensing=sensing)
            consolidator.update(frame, tracks, scores, np.eye(3))
        consolidator.finish()
        return consolidator.visible.ids.tolist()


class TrackSimulator:
    """Feeds a consolidator with views of the wall. An object gets a new track id in each view.

    `objects` is a list of (box on the wall, appearance seed, score). `events` collects the consolidator's events.
    """

    def __init__(self, consolidator, objects):
        self.consolidator = consolidator
        self.objects = objects
        self.frame_number = 0
        self.view_count = 0
        self.events = []

    def observe_view(self, x, duration_s=2.0, zoom=1.0, on_event=None, is_static=True):
        """Show the view whose left edge is at `x`, with the box sizes scaled by `zoom`.

        Return the final candidate id of each object in the view, or None if it is not listed, by index in `objects`.
        """
        self.view_count += 1
        indices = [
            index for index, (box, *_) in enumerate(self.objects) if 0 <= box[0] - x <= IMAGE_SIZE_PX[0] - box[2]
        ]
        objects_in_view = [self.objects[index] for index in indices]
        boxes = np.array([box for box, _, _ in objects_in_view], float).reshape(-1, 4) - (x, 0, 0, 0)
        boxes[:, 2:] *= zoom
        scores = np.array([score for _, _, score in objects_in_view])
        appearances = [make_appearance(seed) for _, seed, _ in objects_in_view]
        tracks = _make_tracks(100 * self.view_count + np.arange(len(indices)), boxes, scores, appearances)
        left = x % WALL_PERIOD_PX
        image = np.ascontiguousarray(WALL_IMAGE[:, left : left + IMAGE_SIZE_PX[0]])

        for _ in range(round(FRAME_RATE_HZ * duration_s)):
            frame = _make_key_frame(self.frame_number, image, is_static=is_static)
            events = self.consolidator.update(frame, tracks, scores, np.eye(3))
            self.frame_number += 1
            self.events = self.events + events
            if on_event:
                for event in events:
                    on_event(event)

        visible = self.consolidator.visible
        ids_by_box = dict(zip(map(tuple, visible.boxes.round()), visible.ids.tolist(), strict=True))
        return {index: ids_by_box.get(tuple(box)) for index, box in zip(indices, boxes.round(), strict=True)}

    def observe_empty_view(self, duration_s=4.0):
        """Show a part of the wall without objects."""
        self.observe_view(-1000, duration_s)

    def get_event_ids(self, event_type="new"):
        """Return the candidate ids of all events of `event_type` so far."""
        return [event.id for event in self.events if event.event == event_type]


def start_run(store_path, objects, **parameter_overrides):
    """Return a `TrackSimulator` whose consolidator has the store at `store_path` and a short query delay."""
    parameters = ConsolidatorParameters(store=str(store_path), query_delay=0.5, **parameter_overrides)
    return TrackSimulator(Consolidator(parameters), objects)
