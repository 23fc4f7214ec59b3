"""Forgets candidates: deletes their rows, and redacts them in the images of other candidates."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kod_proposals.codecs.image import decode_image
from kod_proposals.core.array_types import Array
from kod_proposals.core.atomic_write import STAGING_PREFIX
from kod_proposals.inventory.association import place_recognition
from kod_proposals.inventory.corrections import edit_places
from kod_proposals.inventory.crop_masks import CropMask, find_crop_masks
from kod_proposals.inventory.records import AffectedChange, AffectedView, ForgetPreview
from kod_proposals.inventory.scene_masks import ChangeMask, SceneLocator
from kod_proposals.inventory.storage import queries, scene_images
from kod_proposals.inventory.storage.blob_formats import PLACE_DTYPE
from kod_proposals.inventory.storage.store import Store
from kod_proposals.observation.views import REDACTION_GREY_LEVEL

MAX_USABLE_REDACTED_FRACTION = 0.5  # Of the object's own mask.
REDACTED_VIEW_QUALITY = 1e-7  # For a mostly redacted view. It is below that of any observed view.


class ForgetPlan:
    """All that forgetting `candidate_ids` changes. Use it within the transaction in which it was made."""

    def __init__(self, store: Store, candidate_ids: Sequence[int]) -> None:
        self._store = store
        self._candidate_ids = list(dict.fromkeys(map(store.resolve_id, candidate_ids)))
        self._crop_masks: dict[int, CropMask] = {}  # By view key.
        self._change_masks: dict[int, ChangeMask] = {}  # By row id.
        self._survey_keys: set[int] = set()
        locator = SceneLocator(store)
        for candidate_id in self._candidate_ids:
            self._add_candidate(candidate_id, locator)

    def get_preview(self) -> ForgetPreview:
        views = [
            AffectedView(crop_mask.candidate_id, view_key, _compute_redacted_fraction(crop_mask))
            for view_key, crop_mask in sorted(self._crop_masks.items())
        ]
        changes = [AffectedChange(change.candidate_id, change.run) for change in self._change_masks.values()]
        stored_places = np.array(list(self._store.read_places().values()), PLACE_DTYPE)
        thumbnail_count = _count_thumbnails(stored_places)
        for candidate_id in self._candidate_ids:
            place_recognition.erase_landmarks(stored_places, candidate_id)
        thumbnail_count -= _count_thumbnails(stored_places)
        return ForgetPreview(self._candidate_ids, views, changes, len(self._survey_keys), thumbnail_count)

    def apply(self) -> None:
        store = self._store
        for crop_mask in self._crop_masks.values():
            view = crop_mask.view
            view.image = _redact_pixels(view.decode_unredacted_pixels(), crop_mask.mask)
            store.update_view(view)
            if _compute_redacted_fraction(crop_mask) > MAX_USABLE_REDACTED_FRACTION:
                demote_view(store, view.key)
        for change_mask in self._change_masks.values():
            self._redact_change(change_mask)
        store.execute_many("UPDATE surveys SET jpeg = NULL WHERE key = ?", [(key,) for key in self._survey_keys])
        for candidate_id in self._candidate_ids:
            self._delete_candidate(candidate_id)
        remove_staging_directories(store)

    def _add_candidate(self, candidate_id: int, locator: SceneLocator) -> None:
        neighbour_ids = set()
        for crop_mask in find_crop_masks(self._store, candidate_id):
            neighbour_ids.add(crop_mask.candidate_id)
            if crop_mask.candidate_id not in self._candidate_ids:
                union = self._crop_masks.setdefault(crop_mask.view.key, crop_mask).mask
                union |= crop_mask.mask
        for change_mask in locator.find_change_masks(candidate_id, neighbour_ids):
            if change_mask.candidate_id not in self._candidate_ids:
                union = self._change_masks.setdefault(change_mask.row_id, change_mask).mask
                union |= change_mask.mask
        self._survey_keys |= locator.find_key_frame_keys(candidate_id)

    def _redact_change(self, change_mask: ChangeMask) -> None:
        (jpeg,) = self._store.execute("SELECT jpeg FROM changes WHERE rowid = ?", change_mask.row_id).fetchone()
        image = decode_image(np.frombuffer(jpeg, np.uint8), f"the image of change {change_mask.row_id}")
        image = _redact_pixels(image, change_mask.mask)
        is_checked = scene_images.is_marked_checked(jpeg)
        jpeg = scene_images.encode_scene_image(image, scene_images.CHANGE_JPEG_QUALITY, is_checked)
        self._store.execute("UPDATE changes SET jpeg = ? WHERE rowid = ?", jpeg, change_mask.row_id)

    def _delete_candidate(self, candidate_id: int) -> None:
        edit_places(self._store, lambda stored_places: place_recognition.erase_landmarks(stored_places, candidate_id))
        self._store.delete_candidate(candidate_id)
        self._store.add_revision("forgotten", candidate_id)


def demote_view(store: Store, view_key: int) -> None:
    """Rank a mostly redacted view last, and move its open query to a usable view.

    Without a usable view the query is closed. A run opens another when it has a new view.
    """
    (candidate_id,) = store.execute("SELECT candidate FROM views WHERE key = ?", view_key).fetchone()
    store.execute("UPDATE views SET quality = ? WHERE key = ?", REDACTED_VIEW_QUALITY, view_key)
    store.add_revision("redacted", candidate_id)
    if store.execute("SELECT 1 FROM queries WHERE view = ?", view_key).fetchone():
        (best_view,) = store.read_views(candidate_id, 1, all_runs=True)
        if best_view.quality > REDACTED_VIEW_QUALITY:
            queries.open_query(store, candidate_id, best_view.key)
        else:
            store.execute("DELETE FROM queries WHERE candidate = ?", candidate_id)


def remove_staging_directories(store: Store) -> None:
    """What killed exports have left."""
    for (folder,) in store.execute("DELETE FROM staging RETURNING folder").fetchall():
        if (path := Path(os.fsdecode(folder))).name.startswith(STAGING_PREFIX) and path.is_dir():
            shutil.rmtree(path)


def _compute_redacted_fraction(crop_mask: CropMask) -> float:
    own_region = crop_mask.view.rasterise_mask() > 0
    return float(crop_mask.mask[own_region].mean()) if own_region.any() else 0.0


def _redact_pixels(image: Array, mask: Array) -> Array:
    return np.where(mask[..., None], np.uint8(REDACTION_GREY_LEVEL), image)


def _count_thumbnails(stored_places: Array) -> int:
    return int(stored_places["picture"].any(axis=(1, 2)).sum())
