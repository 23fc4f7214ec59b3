"""Chavali and Batra's proposals: boxes transferred from similar annotated images."""

from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, Boxes, FloatArray
from kod_proposals.core.boxes import iou
from kod_proposals.core.paths import expand_user_path
from kod_proposals.errors import InputError
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.learned.decoding import decode_boxes
from kod_proposals.proposing.learned.edge_filter import has_edges
from kod_proposals.proposing.proposals import ProposalMethod, Proposals
from kod_proposals.proposing.transfer.alignment import BoxAligner
from kod_proposals.proposing.transfer.database import TransferDatabase
from kod_proposals.proposing.transfer.retrieval_features import (
    THUMBNAIL_SIDE_PX,
    compute_network_output,
    compute_retrieval_feature,
    make_thumbnail,
)
from kod_proposals.proposing.transfer.selection import MAX_BOX_COUNT, select_by_coverage, select_by_suppression

WEIGHT_EXPONENT = 6  # A neighbour's weight falls with this power of its squared distance.
SQUARED_DISTANCE_OFFSET = 0.02  # Keeps a duplicate of the query from taking all the weight.
MIN_GUIDANCE_FACTOR = 0.01  # Multiplies the weight of a box in which the network detects nothing.
MIN_BOX_SIDE_FRACTION = 0.01  # Of the image's width or height.


class Neighbour(NamedTuple):
    """A database image that resembles the query. Its boxes are in normalised image coordinates."""

    image_index: int
    is_mirrored: bool  # Whether it matches after a horizontal flip, which `boxes` then includes.
    weight: float  # 1 for the nearest neighbour.
    boxes: Boxes
    warped_boxes: Boxes | None  # Aligned with the query. Only the nearest `warped` neighbours have them.


class TransferProposalMethod(ProposalMethod):
    """Proposes the boxes of the query's nearest neighbours in `database`, by default that of `parameters`."""

    def __init__(self, parameters: ProposerParameters, database: TransferDatabase | None = None) -> None:
        if not (parameters.database or database):
            raise InputError("the transfer method needs --database FILE, which `kod index` makes")
        self._parameters = parameters
        self._database = database or TransferDatabase(expand_user_path(parameters.database))

    def propose(self, image: BgrImage) -> Proposals:
        """Return the proposals for `image`, in its pixels."""
        thumbnail = make_thumbnail(image)
        return self.select_proposals(image, thumbnail, self.find_neighbours(thumbnail))

    def compute_saliency(self, image: BgrImage) -> FloatArray:
        """Return (H, W), from 0 to 1: the normalised sum of the squared scores of the proposals over each pixel."""
        proposals = self.propose(image)
        saliency = np.zeros(image.shape[:2], np.float32)
        for (x, y, width, height), score in zip(proposals.boxes.astype(int), proposals.scores, strict=True):
            saliency[y : y + height, x : x + width] += score**2
        return saliency / saliency.max(initial=1)

    def find_neighbours(self, thumbnail: BgrImage) -> list[Neighbour]:
        """Return the neighbours of the query's `thumbnail`, nearest first."""
        parameters = self._parameters
        database = self._database
        queries = [thumbnail]
        if parameters.selection == "cover":  # Coverage gains from more boxes, so mirror images can match too.
            queries.append(cv2.flip(thumbnail, 1))
        similarities = np.concatenate(
            [database.features @ compute_retrieval_feature(query, database.feature_name) for query in queries]
        )
        nearest = np.argsort(-similarities, kind="stable")[: parameters.neighbours]
        squared_distances = (2 - 2 * similarities[nearest].astype(float)).clip(0) + SQUARED_DISTANCE_OFFSET
        weights = (squared_distances[0] / squared_distances) ** WEIGHT_EXPONENT

        neighbours = []
        for index, weight in zip(nearest.tolist(), weights, strict=True):
            query_index, image_index = divmod(index, len(database.boxes))
            is_mirrored = query_index == 1
            boxes = database.boxes[image_index]
            if is_mirrored:
                boxes = np.column_stack([1 - boxes[:, 0] - boxes[:, 2], boxes[:, 1:]])
            neighbours.append(Neighbour(image_index, is_mirrored, weight, boxes, None))

        if parameters.warped:
            aligner = BoxAligner(thumbnail, parameters.flow)
            for rank, neighbour in enumerate(neighbours[: parameters.warped]):
                warped_boxes = aligner.warp_boxes(self.read_neighbour_thumbnail(neighbour), neighbour.boxes)
                neighbours[rank] = neighbour._replace(warped_boxes=warped_boxes)
        return neighbours

    def read_neighbour_thumbnail(self, neighbour: Neighbour) -> BgrImage:
        """Return the neighbour's thumbnail, mirrored if its boxes are."""
        thumbnail = self._database.read_thumbnail(neighbour.image_index)
        return cv2.flip(thumbnail, 1) if neighbour.is_mirrored else thumbnail

    def select_proposals(self, image: BgrImage, thumbnail: BgrImage, neighbours: list[Neighbour]) -> Proposals:
        """Rank the boxes of `neighbours`, and return the best in pixels of the query `image`."""
        parameters = self._parameters
        box_scale = np.tile(image.shape[1::-1], 2)
        boxes, weights = self._collect_boxes(neighbours)
        usable = np.flatnonzero((boxes[:, 2:].min(1) > MIN_BOX_SIDE_FRACTION) & has_edges(image, boxes * box_scale))
        usable = usable[np.argsort(-weights[usable], kind="stable")[:MAX_BOX_COUNT]]
        boxes = boxes[usable]
        weights = weights[usable]
        if parameters.guided:
            weights = weights * _compute_guidance_factors(thumbnail, boxes)
        select_boxes = select_by_coverage if parameters.selection == "cover" else select_by_suppression
        boxes, scores = select_boxes(boxes, weights, parameters.count)
        return Proposals.from_boxes(boxes * box_scale, scores)

    def _collect_boxes(self, neighbours: list[Neighbour]) -> tuple[Boxes, FloatArray]:
        """Return the neighbours' warped boxes followed by their unwarped ones, and the weight of each box."""
        box_groups = []
        group_weights = []
        for neighbour in neighbours:
            if neighbour.warped_boxes is not None:
                box_groups.append(neighbour.warped_boxes)
                group_weights.append(neighbour.weight)
        for neighbour in neighbours:
            # Flow helps between views of one scene and misleads between two scenes, so coverage gets both versions.
            if neighbour.warped_boxes is None or self._parameters.selection == "cover":
                box_groups.append(neighbour.boxes)
                group_weights.append(neighbour.weight)
        return np.vstack(box_groups), np.repeat(group_weights, [len(group) for group in box_groups])


def _compute_guidance_factors(thumbnail: BgrImage, normalised_boxes: Boxes) -> FloatArray:
    """Return, for each box, MIN_GUIDANCE_FACTOR + the maximum of IoU^2 x objectness over the network's detections."""
    detected_boxes, scores = decode_boxes(compute_network_output(thumbnail, "cells"))
    overlaps = iou(normalised_boxes, detected_boxes / THUMBNAIL_SIDE_PX)
    return MIN_GUIDANCE_FACTOR + (overlaps**2 * scores).max(1)
