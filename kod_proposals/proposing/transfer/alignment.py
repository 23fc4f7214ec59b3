"""Warps a neighbour's boxes into the query image, by the flow between their thumbnails."""

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, Boxes, ByteArray, NumericArray
from kod_proposals.core.boxes import clip_boxes, fit_local_similarity_transforms, warp_boxes
from kod_proposals.core.optical_flow import DenseOpticalFlow
from kod_proposals.proposing.transfer.descriptors import compute_dense_sift
from kod_proposals.proposing.transfer.sift_flow import build_pyramid, compute_sift_flow

SIFT_GRID_SIZE = 32  # A grid of twice this size aligns the boxes no better.
ANCHOR_GRID_SIZE = 16
# (N, 2): the normalised x and y at which the flow is sampled.
ANCHOR_POINTS = ((np.mgrid[:ANCHOR_GRID_SIZE, :ANCHOR_GRID_SIZE][::-1] + 0.5) / ANCHOR_GRID_SIZE).reshape(2, -1).T


class BoxAligner:
    """Aligns the boxes of any number of neighbours with one query, by SIFT flow ("sift") or optical flow ("dis")."""

    def __init__(self, query_thumbnail: BgrImage, flow_method: str) -> None:
        self._uses_sift = flow_method == "sift"
        self._query_pyramid = self._build_pyramid(query_thumbnail)

    def warp_boxes(self, neighbour_thumbnail: BgrImage, boxes: Boxes) -> Boxes:
        """Map `boxes` from the neighbour to the query. Both are in normalised image coordinates."""
        flow = self._compute_flow(neighbour_thumbnail)
        stride = len(flow) // ANCHOR_GRID_SIZE
        anchor_flow = flow[stride // 2 :: stride, stride // 2 :: stride].reshape(-1, 2)
        neighbour_points = ANCHOR_POINTS + anchor_flow / len(flow)
        weights = np.ones(len(ANCHOR_POINTS))
        transforms = fit_local_similarity_transforms(boxes, neighbour_points, ANCHOR_POINTS, weights)
        return clip_boxes(warp_boxes(boxes, transforms), 1, 1)

    def _compute_flow(self, neighbour_thumbnail: BgrImage) -> NumericArray:
        """Return the square flow field from the query to the neighbour, in its own samples."""
        neighbour_pyramid = self._build_pyramid(neighbour_thumbnail)
        if self._uses_sift:
            return compute_sift_flow(self._query_pyramid, neighbour_pyramid)
        return DenseOpticalFlow().compute_flow(self._query_pyramid[0], neighbour_pyramid[0])

    def _build_pyramid(self, thumbnail: BgrImage) -> list[ByteArray]:
        """Return the SIFT pyramid, or for optical flow the grey image as the only level."""
        grey = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY)
        return build_pyramid(compute_dense_sift(grey, SIFT_GRID_SIZE)) if self._uses_sift else [grey]
