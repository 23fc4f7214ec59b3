"""Rejects boxes on textureless surfaces and on sensor noise, which the network mistakes for large objects."""

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, BoolArray, Boxes
from kod_proposals.core.boxes import sum_over_boxes
from kod_proposals.core.images import compute_box_scale, halve_image

PYRAMID_LEVEL = 3  # Edges are detected on the means of 8x8 blocks.
MIN_LAPLACIAN_GREY_LEVELS = 12
# A multiple of the median difference between adjacent pixels. After block averaging, noise hardly ever reaches it.
NOISE_THRESHOLD_FACTOR = 3
NOISE_ROW_STRIDE = 16


def has_edges(image: BgrImage, boxes: Boxes) -> BoolArray:
    """Return whether each box, in pixels of `image`, contains an edge that is stronger than the image's noise."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    sampled_rows = grey[::NOISE_ROW_STRIDE]
    noise_level = float(np.median(cv2.absdiff(sampled_rows[:, 1:], sampled_rows[:, :-1])))
    threshold = max(MIN_LAPLACIAN_GREY_LEVELS, NOISE_THRESHOLD_FACTOR * noise_level)
    block_means = grey
    for _ in range(PYRAMID_LEVEL):
        block_means = halve_image(block_means)
    is_edge = np.abs(cv2.Laplacian(block_means, cv2.CV_16S)[1:-1, 1:-1]) >= threshold
    integral_image = cv2.integral(np.pad(is_edge, 1).view(np.uint8))
    edge_counts, _ = sum_over_boxes(integral_image, boxes * compute_box_scale(image, block_means))
    return edge_counts > 0
