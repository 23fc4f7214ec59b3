"""The tracker's output for one frame."""

from dataclasses import dataclass

import numpy as np

from kod_proposals.core.array_types import Appearances, BoolArray, Boxes, Embeddings, FloatArray, Ids, Masks
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.proposing.proposals import EMBEDDING_DIM

# Horbert et al.'s Table I. Sizes are logarithms of pixels of the working resolution. SVM files store these names.
REGION_FEATURE_NAMES = (
    "width",
    "height",
    "aspect",
    "colour_contrast",
    "region_symmetry",
    "colour_symmetry",
    "convexity",
    "colour_bins",
    "confidence",
    "backward_confidence",
    "backward_overlap",
)
# Objectness is the score of the track's proposal on the last key frame, or 0. Support is its moving average.
FEATURES = (*REGION_FEATURE_NAMES, "objectness", "support")
APPEARANCE_DIM = 2 * EMBEDDING_DIM
COLOUR_WEIGHT = 0.8  # Of the colour descriptor in an appearance. The embedding's weight is 1.
TRACK_NUMBER_BITS = 32  # The low bits of an id count the tracks. The higher bits are the tracker node's epoch.


def compute_appearances(embeddings: Embeddings, colour_descriptors: FloatArray) -> Appearances:
    """Concatenate embeddings and weighted colour descriptors, both (..., EMBEDDING_DIM), into unit vectors."""
    appearances = np.concatenate([embeddings, COLOUR_WEIGHT * colour_descriptors], -1)
    return appearances / (np.linalg.norm(appearances, axis=-1, keepdims=True) + 1e-9)


@dataclass
class Tracks(StructOfArrays):
    """The tracks of one frame, with one row for each."""

    ids: Ids
    boxes: Boxes  # In pixels of the input image.
    masks: Masks
    features: FloatArray  # (N, len(FEATURES)) float32.
    appearances: Appearances  # From the embedding of the track's last proposal, and the region's colours.
    proposed: BoolArray  # (N,): whether a proposal started or confirmed the track since the previous frame.

    def get_feature(self, name: str) -> FloatArray:
        """Return the (N,) column of `features` for one of the names in FEATURES."""
        return self.features[:, FEATURES.index(name)]
