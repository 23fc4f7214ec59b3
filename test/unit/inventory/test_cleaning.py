"""The person check of every stored image, and `clean`. A stub detector finds magenta pixels at any roll only."""

import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest
from helpers.synthetic_images import IMAGE_SIZE_PX, make_background
from helpers.synthetic_tracks import make_appearance, record_static_scene

from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.storage import map_tables
from kod_proposals.inventory.storage.store import Store
from kod_proposals.observation import person_filter
from kod_proposals.observation.views import REDACTION_GREY_LEVEL

MAGENTA = (255, 0, 255)
PERSON_SLICES = np.s_[120:180, 40:160]
BOXES = np.array([(45, 125, 110, 50), (200, 30, 40, 40), (250, 140, 40, 60), (110, 40, 30, 30)], float)


def find_magenta(image):
    return cv2.inRange(image, (230, 0, 230), (255, 25, 255)) > 0


class LyingPersonDetector:
    """Detects magenta in `detect_at_any_roll` only, as the real detector does with a person who is lying down."""

    def __init__(self):
        self.on_check = lambda: None

    def mask(self, image):
        return np.zeros(image.shape[:2], bool)

    def detect_at_any_roll(self, image):
        self.on_check()
        return cv2.dilate(find_magenta(image).view(np.uint8), np.ones((9, 9), np.uint8)) > 0


@pytest.fixture(autouse=True)
def detector(monkeypatch):
    stub = LyingPersonDetector()
    monkeypatch.setattr(person_filter, "get_person_detector", lambda: stub)
    return stub


def record_run(store_path, allow_people, room_index=0):
    """Store a second of a static scene with a lying person, whose track has the first of `BOXES`. Return the ids."""
    image = make_background(*IMAGE_SIZE_PX, room_index)
    image[PERSON_SLICES] = MAGENTA
    depth = np.full(IMAGE_SIZE_PX[::-1], 2, np.float32)
    appearances = [make_appearance(len(BOXES) * room_index + index) for index in range(len(BOXES))]
    return record_static_scene(store_path, image, depth, BOXES, appearances, 10, 20 * room_index, allow_people)


def read_scene_images(store_path):
    """Return the depth key frames' images, their depths, and the place-recognition thumbnails, oldest first."""
    with closing(Store(store_path)) as store:
        keys = sorted(key for key, _, _ in map_tables.read_key_frame_viewpoints(store))
        images = [map_tables.read_key_frame_image(store, key) for key in keys]
        depths = [map_tables.read_key_frame_depth(store, key) for key in keys]
        return images, depths, [place["picture"] for place in store.read_places().values()]


def test_lying_person_is_redacted_in_key_frames_and_thumbnails(tmp_path):
    record_run(tmp_path / "store", allow_people=False)
    (image,), (depth,), (thumbnail,) = read_scene_images(tmp_path / "store")
    assert not find_magenta(image).any()
    assert image[:100].std() > 3
    x = 100 / IMAGE_SIZE_PX[0]
    y = 150 / IMAGE_SIZE_PX[1]
    assert depth[int(y * depth.shape[0]), int(x * depth.shape[1])] == 0
    assert thumbnail[int(y * len(thumbnail)), int(x * len(thumbnail))] == REDACTION_GREY_LEVEL


def test_clean_redacts_people_and_deletes_no_object(tmp_path):
    ids = record_run(tmp_path / "store", allow_people=True)
    assert find_magenta(read_scene_images(tmp_path / "store")[0][0]).any()
    with closing(Inventory(tmp_path / "store", allow_people=True)) as inventory:
        records = inventory.ranking()
        assert inventory.redact_people() == ids[:1]
        assert inventory.ranking() == records
        assert not any(find_magenta(view.decode_pixels()).any() for _, view in inventory.catalogue())
        assert {query.id for query in iter(inventory.take_query, None)} == set(ids[1:])
    (image,), (depth,), (thumbnail,) = read_scene_images(tmp_path / "store")
    assert not find_magenta(image).any()
    assert image[:100].std() > 3
    assert depth[int(150 / IMAGE_SIZE_PX[1] * depth.shape[0]), int(100 / IMAGE_SIZE_PX[0] * depth.shape[1])] == 0
    assert not thumbnail.any()


def test_clean_leaves_checked_images_unchanged(tmp_path):
    store_path = tmp_path / "store"
    record_run(store_path, allow_people=True)
    record_run(store_path, allow_people=False, room_index=1)
    images, _, thumbnails = read_scene_images(store_path)
    with closing(Inventory(store_path)) as inventory:
        inventory.clean()
        cleaned_content = store_path.read_bytes()
        assert inventory.clean() == 0
    assert store_path.read_bytes() == cleaned_content
    cleaned_images, _, cleaned_thumbnails = read_scene_images(store_path)
    assert np.array_equal(cleaned_images[1], images[1])
    assert thumbnails[1].any()
    assert np.array_equal(cleaned_thumbnails[1], thumbnails[1])


def test_clean_holds_no_lock_during_a_check(tmp_path, detector):
    record_run(tmp_path / "store", allow_people=True)
    lock_results = []

    def take_exclusive_lock():
        with closing(sqlite3.connect(tmp_path / "store", timeout=0, isolation_level=None)) as connection:
            lock_results.append(connection.execute("BEGIN EXCLUSIVE"))

    detector.on_check = take_exclusive_lock
    with closing(Inventory(tmp_path / "store")) as inventory:
        inventory.clean()
    assert len(lock_results) > len(BOXES)


def test_clean_does_not_restore_an_image_that_forget_erased_meanwhile(tmp_path, detector):
    ids = record_run(tmp_path / "store", allow_people=True)

    def forget_once():
        detector.on_check = lambda: None
        with closing(Inventory(tmp_path / "store")) as other_inventory:
            other_inventory.forget(ids[1:2])

    detector.on_check = forget_once
    with closing(Inventory(tmp_path / "store")) as inventory:
        inventory.clean()
    assert read_scene_images(tmp_path / "store")[0] == [None]
