"""The tracker's internal state."""

from dataclasses import dataclass

import numpy as np

from kod_proposals.core.array_types import BoolArray, Boxes, Embeddings, FloatArray, Ids, Masks, Scores
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.masks import MASK_SIZE
from kod_proposals.proposing.proposals import EMBEDDING_DIM
from kod_proposals.tracking.colour_model import COLOUR_BIN_COUNT, Histograms
from kod_proposals.tracking.object_frame import GRID_SIZE, AffineMatrices, LevelSets, Poses
from kod_proposals.tracking.tracks import REGION_FEATURE_NAMES
from kod_proposals.tracking.truncation import TruncatedSides


@dataclass
class TrackState(StructOfArrays):
    """One row for each track. Coordinates are in pixels of the working resolution."""

    ids: Ids
    boxes: Boxes
    truncated_sides: TruncatedSides  # Of the track's last proposal.
    masks: Masks
    poses: Poses
    level_sets: LevelSets
    histograms: Histograms
    previous_poses: Poses  # When the features were last measured.
    previous_level_sets: LevelSets  # When the features were last measured.
    accumulated_motions: AffineMatrices  # The scene's motion at the region since then.
    region_features: FloatArray  # (N, len(REGION_FEATURE_NAMES)) float32, as last measured.
    colour_descriptors: FloatArray  # (N, EMBEDDING_DIM) float32, as last measured.
    objectness: Scores
    support: Scores
    embeddings: Embeddings
    proposed: BoolArray

    @classmethod
    def allocate(cls, count: int) -> "TrackState":
        """Return `count` rows of zeros."""
        return cls(
            ids=np.zeros(count, np.int64),
            boxes=np.zeros((count, 4)),
            truncated_sides=np.zeros((count, 4), bool),
            masks=np.zeros((count, MASK_SIZE, MASK_SIZE), bool),
            poses=np.zeros((count, 2, 3)),
            level_sets=np.zeros((count, GRID_SIZE, GRID_SIZE), np.float32),
            histograms=np.zeros((count, 2, COLOUR_BIN_COUNT + 1), np.float32),
            previous_poses=np.zeros((count, 2, 3)),
            previous_level_sets=np.zeros((count, GRID_SIZE, GRID_SIZE), np.float32),
            accumulated_motions=np.zeros((count, 2, 3)),
            region_features=np.zeros((count, len(REGION_FEATURE_NAMES)), np.float32),
            colour_descriptors=np.zeros((count, EMBEDDING_DIM), np.float32),
            objectness=np.zeros(count),
            support=np.zeros(count),
            embeddings=np.zeros((count, EMBEDDING_DIM), np.float32),
            proposed=np.zeros(count, bool),
        )
