"""What every proposal method returns."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kod_proposals.core.array_types import BgrImage, Boxes, Embeddings, FloatArray, Masks, Scores
from kod_proposals.core.boxes import to_boxes
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.masks import DEFAULT_MASK

EMBEDDING_DIM = 64


@dataclass
class Proposals(StructOfArrays):
    """Regions of one image, best first."""

    boxes: Boxes
    scores: Scores  # From 0 to 1.
    masks: Masks
    embeddings: Embeddings  # Unit vectors that describe appearance, or zero where the method has none.

    @classmethod
    def from_boxes(cls, boxes: object = (), scores: object = (), masks: Masks | None = None) -> "Proposals":
        """Return proposals from boxes and scores alone, such as another detector's."""
        rows = to_boxes(boxes)
        masks = np.tile(DEFAULT_MASK, (len(rows), 1, 1)) if masks is None else masks
        return cls(rows, np.array(scores, float), masks, np.zeros((len(rows), EMBEDDING_DIM), np.float32))


class ProposalMethod(Protocol):
    """A proposal method. Subclasses inherit the defaults of a method without state or embeddings."""

    def propose(self, image: BgrImage) -> Proposals:
        """Return the proposals for a BGR image at the working resolution."""

    def propose_in_sequence(self, image: BgrImage, time_s: float, wait: bool) -> Proposals:
        """Return the proposals for a camera's next key frame; see `Proposer.propose_in_sequence`."""
        return self.propose(image)

    def reset(self) -> None:
        """Discard the state of the sequence."""
        return None

    def embed_boxes(self, image: BgrImage, boxes: Boxes) -> Embeddings:
        """Return the (N, EMBEDDING_DIM) embeddings of `boxes`."""
        return np.zeros((len(boxes), EMBEDDING_DIM), np.float32)

    def compute_saliency(self, image: BgrImage) -> FloatArray:
        """Return a map from 0 to 1, of any size, of where the method expects objects. It is only displayed."""
