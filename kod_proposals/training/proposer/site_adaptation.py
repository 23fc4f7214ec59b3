"""Examples of a user's own site: frames of their recordings, corrected by what their store says of the objects."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, BoolArray, Embeddings
from kod_proposals.core.images import resize_to_working_resolution
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.reembedding import embed_crop
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.training.examples import Example

SAME_OBJECT_SIMILARITY = 0.85  # From this similarity of embeddings, a box shows a stored object.


class _RatedFrame(NamedTuple):
    sharpness: float
    image: BgrImage


def select_sharp_frames(images: Iterable[BgrImage], max_count: int) -> list[BgrImage]:
    """Return the sharpest frame of each of at most `max_count` equal intervals, in bounded memory.

    The recording's length is unknown, so the intervals double whenever there are twice as many as needed.
    """
    best_by_interval: dict[int, _RatedFrame] = {}
    interval_length = 1
    for frame_number, image in enumerate(map(resize_to_working_resolution, images)):
        if frame_number // interval_length >= 2 * max_count:
            best_by_interval = _keep_sharpest((index // 2, frame) for index, frame in best_by_interval.items())
            interval_length *= 2
        index = frame_number // interval_length
        sharpness = cv2.norm(cv2.Laplacian(image[::2, ::2], cv2.CV_16S), cv2.NORM_L1)
        if index not in best_by_interval or sharpness > best_by_interval[index].sharpness:
            best_by_interval[index] = _RatedFrame(sharpness, image)
    interval_count = len(best_by_interval)
    merged = _keep_sharpest((index * max_count // interval_count, frame) for index, frame in best_by_interval.items())
    return [frame.image for frame in merged.values()]


def _keep_sharpest(indexed_frames: Iterable[tuple[int, _RatedFrame]]) -> dict[int, _RatedFrame]:
    return dict(sorted(indexed_frames, key=lambda item: (item[0], item[1].sharpness)))


class StoreLabels(NamedTuple):
    """The N views of the objects that a store names or hides."""

    embeddings: Embeddings  # (N, EMBEDDING_DIM), by the proposer that is being adapted.
    is_hidden: BoolArray  # (N,) bool.

    @classmethod
    def read_store(cls, store_path: Path, proposer: Proposer) -> "StoreLabels":
        """Embed the views with `proposer`, whichever network the store was made with."""
        embeddings = []
        hidden_flags = []
        with closing(Inventory(store_path, read_only=True)) as inventory:
            for is_hidden in (False, True):
                for record, _ in inventory.catalogue(hidden=is_hidden):
                    views = inventory.views(record.id, all_runs=True) if is_hidden or record.answer else []
                    embeddings += [embed_crop(view, proposer.embed_boxes) for view in views]
                    hidden_flags += [is_hidden] * len(views)
        return cls(np.array(embeddings), np.array(hidden_flags, bool))

    def correct_example(self, example: Example, proposer: Proposer) -> Example:
        """Trust the boxes of named objects fully, and make those of hidden ones background.

        Each stored view matches at most one box.
        """
        if not len(self.is_hidden) or not len(example.boxes):
            return example
        similarities = proposer.embed_boxes(example.image, example.boxes) @ self.embeddings.T
        similarities *= similarities == similarities.max(0)
        is_matched = similarities.max(1) >= SAME_OBJECT_SIMILARITY
        is_background = is_matched & self.is_hidden[similarities.argmax(1)]
        return replace(example, trust=np.where(is_matched, 1.0, example.trust)).select_objects(~is_background)
