"""Proposals from a class-agnostic network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kod_proposals.core.array_types import BgrImage, Boxes, ByteArray, Embeddings, FloatArray
from kod_proposals.core.images import WORKING_SIDE_PX, compute_box_scale
from kod_proposals.networks.model import get_network_path
from kod_proposals.networks.preprocessing import resize_for_network
from kod_proposals.networks.runtime import is_fusion_network, open_network
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.learned.decoding import (
    decode_boxes,
    decode_masks,
    pool_embeddings,
    suppress_with_box_voting,
)
from kod_proposals.proposing.learned.dino_features import NO_DINO_FEATURES, DinoFeatures, compute_tokens
from kod_proposals.proposing.learned.edge_filter import has_edges
from kod_proposals.proposing.learned.feature_propagation import FeaturePropagator
from kod_proposals.proposing.proposals import ProposalMethod, Proposals

MAX_ENLARGEMENT = 2.0


def make_network_input(image: BgrImage) -> ByteArray:
    """Return a BGR image as the network's BGRA input, at the working resolution or at most MAX_ENLARGEMENT."""
    return resize_for_network(image, min(MAX_ENLARGEMENT, WORKING_SIDE_PX / max(image.shape)))


def run_network(
    session: Any, output_names: Sequence[str], pixels: ByteArray, features: DinoFeatures = NO_DINO_FEATURES
) -> list[FloatArray]:
    """Return the (rows, columns, channels) maps for BGRA `pixels`. Only a fusion network's `cells` use `features`."""
    inputs = {"image": pixels[None]}
    if is_fusion_network(session):
        inputs |= features.to_network_inputs(pixels)
    return [output[0] for output in session.run(output_names, inputs)]


class LearnedProposalMethod(ProposalMethod):
    """Runs the network of `parameters.network`, and DINOv2 if that network needs it."""

    def __init__(self, parameters: ProposerParameters) -> None:
        self._count = parameters.count
        self._token_side_px = parameters.token_side
        self._network = open_network(get_network_path(parameters))
        self._uses_dino = is_fusion_network(self._network)
        self._propagator = FeaturePropagator(self._compute_tokens, parameters.context_interval)

    def propose(self, image: BgrImage) -> Proposals:
        features = DinoFeatures(self._compute_tokens(image)) if self._uses_dino else NO_DINO_FEATURES
        return self._propose_with_features(image, features)

    def propose_in_sequence(self, image: BgrImage, time_s: float, wait: bool) -> Proposals:
        features = self._propagator.update(image, time_s, wait) if self._uses_dino else NO_DINO_FEATURES
        return self._propose_with_features(image, features)

    def reset(self) -> None:
        self._propagator.reset()

    def embed_boxes(self, image: BgrImage, boxes: Boxes) -> Embeddings:
        pixels = make_network_input(image)
        (appearance,) = run_network(self._network, ["appearance"], pixels)
        return pool_embeddings(appearance, boxes / compute_box_scale(pixels, image))

    def compute_saliency(self, image: BgrImage) -> FloatArray:
        (cells,) = run_network(self._network, ["cells"], make_network_input(image))
        _, scores = decode_boxes(cells)
        return scores.reshape(cells.shape[:2])

    def _compute_tokens(self, image: BgrImage) -> FloatArray:
        return compute_tokens(make_network_input(image), self._token_side_px)

    def _propose_with_features(self, image: BgrImage, features: DinoFeatures) -> Proposals:
        pixels = make_network_input(image)
        cells, appearance = run_network(self._network, ["cells", "appearance"], pixels, features)
        to_image_scale = compute_box_scale(pixels, image)
        boxes, scores = decode_boxes(cells)
        # Voting lowers scores and boxes without edges are dropped, so more than `count` cells have to take part.
        max_cell_count = 2 * self._count + 50
        cell_indices, boxes, scores = suppress_with_box_voting(
            boxes * to_image_scale, scores, np.argsort(-scores), max_cell_count
        )
        scores *= has_edges(image, boxes)
        rows = np.argsort(-scores, kind="stable")[: min(self._count, np.count_nonzero(scores))]
        network_boxes = boxes[rows] / to_image_scale
        masks = decode_masks(cells, cell_indices[rows], network_boxes)
        return Proposals(boxes[rows], scores[rows], masks, pool_embeddings(appearance, network_boxes))
