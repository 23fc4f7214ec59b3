"""`forget` removes one object, and redacts it in the images of the others."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from helpers import synthetic_tracks
from helpers.redaction import compute_distance_from_grey
from helpers.synthetic_images import IMAGE_SIZE_PX, make_background
from helpers.synthetic_tracks import start_run

from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.masks import MASK_SIZE
from kod_proposals.observation.views import crop_image

TABLE = ((20, 20, 200, 150), 0, 0.7)
MUG = ((80, 50, 72, 72), 1, 0.6)
DISTANT_OBJECT = ((270, 30, 40, 40), 2, 0.6)


def observe_objects(store_path, objects):
    run = start_run(store_path, objects, allow_people=True)
    with closing(run.consolidator):
        return list(run.observe_view(0).values())


def record_depth_run(store_path, boxes_by_name):
    """Store 3 s of objects 1 m in front of a static RGB-D camera, with a wall at 2 m. Return their ids by name."""
    image = make_background(*IMAGE_SIZE_PX) // 2
    depth = np.full(IMAGE_SIZE_PX[::-1], 2, np.float32)
    for name, box in boxes_by_name.items():
        crop_image(image, box)[:] = (0, 0, 255) if name == "red" else (255, 0, 0)
        crop_image(depth, box)[:] = 1
    appearances = [synthetic_tracks.make_appearance(ord(name[0])) for name in boxes_by_name]
    ids = synthetic_tracks.record_static_scene(store_path, image, depth, list(boxes_by_name.values()), appearances, 30)
    return dict(zip(boxes_by_name, ids, strict=True))


def find_red_pixels(view):
    pixels = view.decode_pixels()
    return (pixels[..., 2] > 200) & (pixels[..., 0] < 60)


def read_records(inventory):
    """Return, by id, everything about each object except its pixels."""
    events = inventory.events()
    changes = inventory.changes()
    return {
        record.id: (
            inventory.where(record.id),
            inventory.answers(record.id),
            sorted(view.key for view in inventory.views(record.id, -1)),
            [(event.event, event.frame, event.crop and event.crop.key) for event in events if event.id == record.id],
            [(*change[:5], bool(change.before), bool(change.after)) for change in changes if change.id == record.id],
        )
        for record in inventory.ranking()
    }


def read_images(inventory):
    """Return the JPEGs of all views by (id, view key), and those of changes by (id, "run", run)."""
    images = {}
    for record in inventory.ranking():
        images |= {(record.id, view.key): view.jpeg for view in inventory.views(record.id, -1)}
    for change in inventory.changes():
        for view in (change.before, change.after):
            if view and not view.key:
                images[change.id, "run", change.run] = view.jpeg
    return images


def find_redacted_pixels(view, box):
    x, y, width, height = np.subtract(box, (*view.crop_box[:2], 0, 0))
    return compute_distance_from_grey(view.decode_pixels()[y : y + height, x : x + width]) < 6


def test_forgetting_any_object_leaves_all_others_unchanged(visits_directory, tmp_path):
    shutil.copy(visits_directory / "store", tmp_path / "named")
    with closing(Inventory(tmp_path / "named")) as inventory:
        for record in inventory.ranking()[::2]:
            inventory.answer(record.id, Answer(f"item {record.id}", 1))
        records = read_records(inventory)
        images = read_images(inventory)
    assert len(records) >= 10
    redacted_change_counts = []

    for forgotten_id in records:
        shutil.copy(tmp_path / "named", tmp_path / "store")
        with closing(Inventory(tmp_path / "store")) as inventory:
            preview = inventory.preview_forget([forgotten_id])
            inventory.forget([forgotten_id])
            assert read_records(inventory) == {key: value for key, value in records.items() if key != forgotten_id}
            altered_images = {key for key, jpeg in read_images(inventory).items() if jpeg != images[key]}
        announced_images = {(view.candidate_id, view.view_key) for view in preview.redacted_views}
        announced_images |= {(change.candidate_id, "run", change.run) for change in preview.redacted_changes}
        assert altered_images <= announced_images
        redacted_change_counts.append(len(preview.redacted_changes))
    assert min(redacted_change_counts) == 0 < max(redacted_change_counts)


def test_object_is_redacted_in_the_image_of_another_objects_change(tmp_path):
    """A second run finds an object gone. The image of its location shows a red object beside it."""
    boxes = {"red": (170, 100, 30, 30), "gone": (120, 95, 40, 40), "distant": (275, 20, 30, 30)}
    ids = record_depth_run(tmp_path / "store", boxes)
    del boxes["gone"]
    record_depth_run(tmp_path / "store", boxes)
    with closing(Inventory(tmp_path / "store", allow_people=True)) as inventory:
        (change,) = inventory.changes()
        assert find_red_pixels(change.after).sum() > 400
        inventory.forget([ids["distant"]])
        assert inventory.changes()[0].after.jpeg == change.after.jpeg
        inventory.forget([ids["red"]])
        redacted_view = inventory.changes()[0].after
    assert not find_red_pixels(redacted_view).any()
    assert (compute_distance_from_grey(redacted_view.decode_pixels()) < 3).mean() < 0.5


def test_redaction_follows_the_mask_and_not_the_box(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic_tracks, "DEFAULT_MASK", np.tri(MASK_SIZE, dtype=bool))
    table_id, mug_id, distant_id = observe_objects(tmp_path / "store", [TABLE, MUG, DISTANT_OBJECT])
    with closing(Inventory(tmp_path / "store", allow_people=True)) as inventory:
        distant_jpeg = inventory.fetch(distant_id)[1].jpeg
        inventory.forget([mug_id])
        is_redacted = find_redacted_pixels(inventory.fetch(table_id)[1], MUG[0])
        assert inventory.fetch(distant_id)[1].jpeg == distant_jpeg
    assert is_redacted[np.tri(72, k=-2, dtype=bool)].all()
    assert is_redacted[:20, -20:].mean() < 0.5


@pytest.mark.parametrize("is_same_viewpoint", [True, False])
def test_object_is_redacted_in_a_view_from_a_run_that_did_not_track_it(tmp_path, monkeypatch, is_same_viewpoint):
    table_id, mug_id, _ = observe_objects(tmp_path / "store", [TABLE, MUG, DISTANT_OBJECT])
    if not is_same_viewpoint:
        other_wall_image = np.random.default_rng(0).integers(0, 256, synthetic_tracks.WALL_IMAGE.shape, np.uint8)
        monkeypatch.setattr(synthetic_tracks, "WALL_IMAGE", other_wall_image)
    (second_table_id,) = observe_objects(tmp_path / "store", [TABLE])
    with closing(Inventory(tmp_path / "store", allow_people=True)) as inventory:
        if inventory.listed(second_table_id).id != table_id:
            inventory.merge([second_table_id], table_id)
        inventory.forget([mug_id])
        views = inventory.views(table_id, -1)
    assert len(views) == 2
    assert all(find_redacted_pixels(view, MUG[0])[8:-8, 8:-8].all() for view in views)
    assert find_redacted_pixels(views[0], TABLE[0]).mean() < 0.6
    assert find_redacted_pixels(views[1], TABLE[0]).all() != is_same_viewpoint


def test_fully_redacted_neighbour_is_asked_about_only_with_a_new_view(tmp_path):
    objects = [TABLE, MUG, DISTANT_OBJECT, ((250, 100, 40, 40), 3, 0.6), ((240, 180, 40, 40), 4, 0.6)]
    table_id, mug_id, *_ = observe_objects(tmp_path / "store", objects)
    with closing(Inventory(tmp_path / "store", allow_people=True)) as inventory:
        inventory.forget([table_id])
        assert find_redacted_pixels(inventory.fetch(mug_id)[1], MUG[0]).all()
        assert mug_id not in [query.id for query in iter(inventory.take_query, None)]
        assert observe_objects(tmp_path / "store", objects[1:])[0] == mug_id
        queries = {query.id: query for query in iter(inventory.take_query, None)}
        assert find_redacted_pixels(queries[mug_id].view, MUG[0]).mean() < 0.5


def test_command_prints_the_affected_views_and_a_dry_run_changes_nothing(tmp_path, run_kod):
    store_path = tmp_path / "store"
    table_id, mug_id, distant_id = observe_objects(store_path, [TABLE, MUG, DISTANT_OBJECT])
    content = store_path.read_bytes()
    preview = run_kod("store", "forget", store_path, mug_id, "--dry-run")
    assert f"of object {table_id}," in preview
    assert f"object {distant_id}" not in preview
    assert store_path.read_bytes() == content
    assert run_kod("store", "forget", store_path, mug_id) == preview
    with closing(Inventory(store_path)) as inventory:
        assert {record.id for record in inventory.ranking()} == {table_id, distant_id}
