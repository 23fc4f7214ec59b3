"""No image of a person is stored, exported or announced."""

from contextlib import closing

import cv2
import numpy as np
import pytest
from helpers.pipelines import make_pipeline
from helpers.portrait_scene import (
    FACE_BOX,
    PORTRAIT_IMAGE,
    make_carton_scene,
    make_portrait_scene,
    render_static_frames,
)
from helpers.redaction import compute_distance_from_grey
from helpers.shelf_scenes import FRAME_RATE_HZ, run_and_match_ids

from kod_proposals.core.boxes import intersection_over_area
from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.observation import person_filter

MAX_VISIBLE_FACE_FRACTION = 0.05
# The outline of the person in PORTRAIT_IMAGE.
SILHOUETTE = np.array([(0, 250), (5, 150), (60, 120), (55, 15), (145, 15), (140, 120), (195, 150), (200, 250)])


def compute_visible_fraction(view, face_box):
    """Return the fraction of `face_box` that the view's crop shows unredacted."""
    x, y, width, height = np.rint(face_box - (*view.crop_box[:2], 0, 0)).astype(int)
    face_pixels = view.decode_pixels()[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
    return np.count_nonzero(compute_distance_from_grey(face_pixels) > 12) / (width * height)


def compute_max_visible_fraction(views, face_box):
    return max(compute_visible_fraction(view, face_box) for view in views)


def read_all_views(inventory):
    stored_views = [view for record in inventory.ranking() for view in inventory.views(record.id, -1)]
    return stored_views + [event.crop for event in inventory.events() if event.crop]


@pytest.mark.parametrize(("preset", "frame_count"), [("default", 15), ("paper", 8)])
def test_no_view_shows_the_face_and_the_objects_beside_it_are_listed(preset, frame_count):
    frames, boxes, face_box = make_portrait_scene()
    with make_pipeline(preset=preset) as pipeline:
        ids, _ = run_and_match_ids(pipeline, frames[:frame_count], boxes)
        views = read_all_views(pipeline.consolidator.inventory)
    assert len(set(ids) - {None}) >= 2
    assert compute_max_visible_fraction(views, face_box) < MAX_VISIBLE_FACE_FRACTION
    assert not [view.box for view in views if intersection_over_area(np.array([view.box]), face_box[None]) > 0.5]


def test_a_passing_person_causes_no_query_and_occluded_objects_keep_their_ids():
    world, boxes = make_carton_scene()
    person_mask = cv2.fillPoly(np.zeros(PORTRAIT_IMAGE.shape[:2], np.uint8), [SILHOUETTE], 1)
    entry_frame_number = 5 * FRAME_RATE_HZ

    def render_world(frame_number):
        image = world.copy()
        x = 35 * (frame_number - entry_frame_number)
        if 0 <= x <= 490:
            cv2.copyTo(PORTRAIT_IMAGE, person_mask, image[130:380, x : x + 200])
        return image

    with make_pipeline() as pipeline:
        ids, events = run_and_match_ids(pipeline, render_static_frames(render_world, 12), boxes)
        assert sorted(pipeline.consolidator.visible.ids.tolist())[:3] == sorted(ids)
    assert not [(event.event, event.frame) for event in events if event.crop and event.frame > entry_frame_number]


def test_a_face_that_the_frame_check_missed_is_in_no_crop_and_no_object_is_mostly_redacted(monkeypatch):
    monkeypatch.setattr(person_filter.PersonFilter, "process_key_frame", lambda *_: None)
    frames, boxes, face_box = make_portrait_scene()
    with make_pipeline() as pipeline:
        run_and_match_ids(pipeline, frames[:4], boxes)
        views = read_all_views(pipeline.consolidator.inventory)
    assert len(views) >= len(boxes)
    assert compute_max_visible_fraction(views, face_box) < MAX_VISIBLE_FACE_FRACTION
    for view in views:
        is_redacted = compute_distance_from_grey(view.decode_pixels()) < 4
        assert is_redacted[view.rasterise_mask() > 0].mean() < 0.6


def test_a_store_with_people_sends_none_and_can_be_cleaned(tmp_path, run_kod):
    store_path = tmp_path / "store"
    frames, boxes, face_box = make_portrait_scene()
    with make_pipeline(f"store={store_path}", "allow_people=true") as pipeline:
        ids, _ = run_and_match_ids(pipeline, frames, boxes)

    def measure_visible_fraction(allow_people):
        with closing(Inventory(store_path, allow_people=allow_people)) as inventory:
            queries = list(iter(inventory.take_query, None))
            for query in queries:
                inventory.put_off(query.id)
            assert set(ids) <= {query.id for query in queries}
            return compute_max_visible_fraction(read_all_views(inventory) + [query.view for query in queries], face_box)

    assert measure_visible_fraction(allow_people=True) > 0.7
    assert measure_visible_fraction(allow_people=False) < MAX_VISIBLE_FACE_FRACTION
    assert int(run_kod("store", "clean", store_path).split()[0]) > 0
    assert measure_visible_fraction(allow_people=True) < MAX_VISIBLE_FACE_FRACTION


def test_a_view_that_cannot_be_checked_is_not_sent(tmp_path, monkeypatch):
    frames, boxes, _ = make_portrait_scene()
    with make_pipeline(f"store={tmp_path / 'store'}", "allow_people=true") as pipeline:
        ids, _ = run_and_match_ids(pipeline, frames[:3], boxes)
    model_path = tmp_path / "people.onnx"
    model_path.write_text("damaged")
    monkeypatch.setattr(person_filter, "get_person_detector", lambda: person_filter.PersonDetector(model_path))
    with closing(Inventory(tmp_path / "store")) as inventory:
        for read_view in (inventory.take_query, lambda: inventory.fetch(ids[0])[1].jpeg):
            with pytest.raises(InputError, match=r"people\.onnx"):
                read_view()
    first_shot, _ = frames[0]
    with make_pipeline() as pipeline, pytest.raises(InputError, match=r"people\.onnx"):
        pipeline.update(first_shot)


@pytest.mark.parametrize("roll_degrees", [-110, -60, 60, 110])
def test_a_face_is_detected_when_the_camera_rolls(roll_degrees):
    square_image = cv2.copyMakeBorder(PORTRAIT_IMAGE, 20, 20, 45, 45, cv2.BORDER_REPLICATE)
    face_centre = FACE_BOX[:2] + FACE_BOX[2:] / 2 + (45, 20)
    rotation = cv2.getRotationMatrix2D((145, 145), roll_degrees, 1)
    x, y = np.rint(rotation @ (*face_centre, 1)).astype(int)
    rotated_image = cv2.warpAffine(square_image, rotation, (290, 290))
    person_mask = person_filter.get_person_detector().detect_at_any_roll(rotated_image)
    assert person_mask[y - 15 : y + 15, x - 15 : x + 15].all()
