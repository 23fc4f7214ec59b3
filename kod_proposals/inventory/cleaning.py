"""Redacts people in the images that were stored without the person check.

The check runs outside of any transaction, so that a run can use the store meanwhile.
"""

import json

import numpy as np

from kod_proposals.codecs.image import decode_image
from kod_proposals.core.array_types import Array
from kod_proposals.inventory.erasure import REDACTED_VIEW_QUALITY, demote_view
from kod_proposals.inventory.storage import map_tables, scene_images
from kod_proposals.inventory.storage.store import Store
from kod_proposals.observation import person_filter


def redact_unchecked_images(store: Store) -> list[int]:
    """Redact people in all unchecked images. Return the ids of the candidates that have no usable view left."""
    _clean_scene_images(store, "surveys", scene_images.KEY_FRAME_JPEG_QUALITY)
    _clean_scene_images(store, "changes", scene_images.CHANGE_JPEG_QUALITY)
    with store.open_read_transaction():
        view_keys = [key for (key,) in store.execute("SELECT key FROM views WHERE NOT checked")]
    person_view_keys = [view_key for view_key in view_keys if _clean_view(store, view_key)]
    owners = "SELECT candidate FROM views WHERE key IN (SELECT value FROM json_each(?))"
    query = f"SELECT candidate FROM views WHERE candidate IN ({owners}) GROUP BY candidate HAVING max(quality) = ?"
    with store.open_read_transaction():
        rows = store.execute(query, json.dumps(person_view_keys), REDACTED_VIEW_QUALITY)
        return [candidate_id for (candidate_id,) in rows]


def erase_unchecked_thumbnails(store: Store) -> None:
    """Erase the place thumbnails that may be from a run with unchecked views. They are too small for the check.

    A place's `age` is the first frame of the run that last wrote it, which may be later than its thumbnail's run.
    """
    run_start = "(SELECT max(first_frame) FROM runs WHERE first_frame <= frame)"
    rows = store.execute(f"SELECT candidate, {run_start} FROM views WHERE NOT checked").fetchall()
    if not rows:
        return
    unchecked_ids = [candidate_id for candidate_id, _ in rows]
    unchecked_ages = {first_frame for _, first_frame in rows}
    ages = dict(store.execute("SELECT number, age FROM places"))
    for number, place in store.read_places().items():
        has_unchecked_landmark = np.isin(place["ids"], unchecked_ids).any()
        if ages[number] in unchecked_ages or (ages[number] > min(unchecked_ages) and has_unchecked_landmark):
            place["picture"] = 0
            store.execute("UPDATE places SET content = ? WHERE number = ?", place.tobytes(), number)
            store.add_revision("thumbnail_erased", number)


def _clean_scene_images(store: Store, table: str, jpeg_quality: int) -> None:
    with store.open_read_transaction():
        row_ids = [row_id for (row_id,) in store.execute(f"SELECT rowid FROM {table} WHERE jpeg NOT NULL")]
    for row_id in row_ids:
        while jpeg := _read_unchecked_jpeg(store, table, row_id):
            image = decode_image(np.frombuffer(jpeg, np.uint8), f"the image in row {row_id} of {table}")
            redacted_image = person_filter.redact_people(image)
            if redacted_image is image:
                checked_jpeg = scene_images.mark_checked(jpeg)
            else:
                checked_jpeg = scene_images.encode_scene_image(redacted_image, jpeg_quality, is_checked=True)
            # If `forget` has changed the image meanwhile, this updates no row, and the loop checks the new image.
            with store.open_write_transaction():
                store.execute(f"UPDATE {table} SET jpeg = ? WHERE rowid = ? AND jpeg = ?", checked_jpeg, row_id, jpeg)
                if table == "surveys" and redacted_image is not image:
                    _redact_survey_depth(store, row_id, redacted_image)


def _redact_survey_depth(store: Store, survey_key: int, redacted_image: Array) -> None:
    if (depth := map_tables.read_key_frame_depth(store, survey_key)) is not None:
        scene_images.erase_redacted_depth(depth, redacted_image)
        map_tables.update_key_frame_depth(store, survey_key, depth)


def _read_unchecked_jpeg(store: Store, table: str, row_id: int) -> bytes | None:
    with store.open_read_transaction():
        row = store.execute(f"SELECT jpeg FROM {table} WHERE rowid = ? AND jpeg NOT NULL", row_id).fetchone()
    return row[0] if row and not scene_images.is_marked_checked(row[0]) else None


def _clean_view(store: Store, view_key: int) -> bool:
    """Redact the people in a view. Return whether they covered most of its object."""
    while True:
        with store.open_read_transaction():
            view = store.read_view(view_key)
        if view is None or view.is_redacted:
            return False
        unchecked_jpeg = view.jpeg
        is_person = person_filter.redact_view(view)
        checked_jpeg = view.jpeg
        with store.open_write_transaction():
            update = "UPDATE views SET jpeg = ?, checked = 1 WHERE key = ? AND jpeg = ?"
            if store.execute(update, checked_jpeg, view_key, unchecked_jpeg).rowcount:
                if is_person:
                    demote_view(store, view_key)
                return is_person
