"""Makes a store's appearances those of another model, from its crops."""

import logging
from collections.abc import Callable

import cv2
import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.core.images import WORKING_SIDE_PX
from kod_proposals.errors import InputError
from kod_proposals.inventory.candidate_table import l2_normalise
from kod_proposals.inventory.corrections import edit_places
from kod_proposals.inventory.storage.blob_formats import APPEARANCE_QUANTISATION_SCALE
from kod_proposals.inventory.storage.store import Store
from kod_proposals.networks.model import ModelInfo
from kod_proposals.observation.views import View
from kod_proposals.proposing.proposals import EMBEDDING_DIM
from kod_proposals.tracking.tracks import compute_appearances

EmbedFunction = Callable[[Array, Array], Array]  # From an image and boxes in it to their embeddings.
SURROUND = 32  # Pixels above and below a crop, for what the network would have seen around it.
log = logging.getLogger(__name__)


def migrate_to_model(store: Store, model: ModelInfo, embed: EmbedFunction | None) -> None:
    """Refuses a model with which the store's objects could not be recognised."""
    if store.read_setting("model") == model.name:
        return
    rebuilt = {}
    if ids := [each for (each,) in store.execute("SELECT DISTINCT candidate FROM views")]:
        if model.name == ModelInfo().name:
            raise InputError(
                f"{store.path} knows its objects by a network's embeddings, which this method does not make; "
                "use the method `learned`, or another store"
            )
        if embed is None:
            raise InputError(f"{store.path} is from another network, and this one is not here to rebuild it with")
        log.warning("rebuilding the embeddings of %d objects for another network; this is done once", len(ids))
        rebuilt = {candidate: _rebuild(store, candidate, embed) for candidate in ids}
    for (candidate,) in store.execute(
        "SELECT id FROM candidates WHERE id NOT IN (SELECT candidate FROM views)"
    ).fetchall():
        store.delete_candidate(candidate)
    edit_places(store, lambda places: _rebuild_landmarks(places, rebuilt))
    store.write_setting("model", model.name)


def _rebuild(store: Store, candidate: int, embed: EmbedFunction) -> Array:
    """Returns its new embedding. The colours in an appearance do not depend on the model."""
    views, (_, sums) = store.read_views(candidate, all_runs=True), store.read_statistics(candidate)
    embeddings = np.array([embed_crop(view, embed) for view in views])
    for view, embedding in zip(views, embeddings, strict=True):
        view.appearance = _with_embeddings(view.appearance, embedding)
        store.update_view(view)
    embedding, old = l2_normalise(np.array([view.quality for view in views]) @ embeddings), sums["appearance_sums"]
    sums["appearance_sums"] = np.linalg.norm(old) * _with_embeddings(old, embedding)
    store.write_statistics(candidate, sums)
    return embedding


def embed_crop(view: View, embed: EmbedFunction) -> Array:
    """On a strip as wide as a working frame, so that the network sees it at the size that it had there."""
    scale = min(WORKING_SIDE_PX / max(view.frame_side_px, 1), 2)
    width, height = (min(max(round(side * scale), 1), WORKING_SIDE_PX) for side in view.crop_box[2:])
    crop = cv2.resize(view.decode_pixels(), (width, height), interpolation=cv2.INTER_AREA)
    spare = min(32 * -(-(height + 2 * SURROUND) // 32), WORKING_SIDE_PX) - height
    left, top = (WORKING_SIDE_PX - width) // 2, spare // 2
    strip = cv2.copyMakeBorder(crop, top, spare - top, left, WORKING_SIDE_PX - width - left, cv2.BORDER_REPLICATE)
    where = (np.array(view.box) - (*view.crop_box[:2], 0, 0)) * scale + (left, top, 0, 0)
    return embed(strip, where[None])[0]


def _with_embeddings(appearances: Array, embeddings: Array) -> Array:
    return compute_appearances(embeddings, l2_normalise(appearances[..., EMBEDDING_DIM:]))


def _rebuild_landmarks(places: Array, rebuilt: dict[int, Array]) -> Array:
    """A landmark takes its candidate's embedding. One without a crop is dropped."""
    for place in places:
        known = np.array([each in rebuilt for each in place["ids"].tolist()])
        embeddings = np.array([rebuilt[each] for each in place["ids"][known].tolist()]).reshape(-1, EMBEDDING_DIM)
        place["appearances"][known] = np.rint(
            APPEARANCE_QUANTISATION_SCALE
            * _with_embeddings(place["appearances"][known] / APPEARANCE_QUANTISATION_SCALE, embeddings)
        )
        for name in ("ids", "boxes", "appearances"):
            place[name][~known] = 0
    return np.arange(len(places))
