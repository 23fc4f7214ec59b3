"""Box overlaps, suppression and warping, against pixel counts and hand-worked cases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kod_proposals.core.boxes import intersection_over_area, iou, non_max_suppression, to_boxes, warp_boxes

COORDINATES = st.integers(0, 20)
SIDES = st.integers(1, 12)
BOXES = st.lists(st.tuples(COORDINATES, COORDINATES, SIDES, SIDES), min_size=1, max_size=8).map(to_boxes)
AFFINE_MATRIX = np.array([[2.0, 0, 1], [0, 3, -1]])


def rasterise_boxes(boxes):
    regions = np.zeros((len(boxes), 32, 32), bool)
    for region, (x, y, width, height) in zip(regions, boxes.astype(int), strict=True):
        region[y : y + height, x : x + width] = True
    return regions


@given(BOXES, BOXES)
def test_overlaps_equal_the_ratios_of_pixel_counts(first_boxes, second_boxes):
    first_regions = rasterise_boxes(first_boxes)[:, None]
    second_regions = rasterise_boxes(second_boxes)
    intersections = (first_regions & second_regions).sum((2, 3))
    unions = (first_regions | second_regions).sum((2, 3))
    assert np.allclose(iou(first_boxes, second_boxes), intersections / unions)
    assert np.allclose(intersection_over_area(first_boxes, second_boxes), intersections / first_regions.sum((2, 3)))


@given(BOXES)
def test_a_box_is_suppressed_exactly_if_it_overlaps_a_selected_box_of_higher_score(boxes):
    iou_threshold = 0.31
    selected_rows = non_max_suppression(boxes, -np.arange(len(boxes)), iou_threshold).tolist()
    overlaps = iou(boxes, boxes)
    for row in range(len(boxes)):
        higher_rows = [selected_row for selected_row in selected_rows if selected_row < row]
        assert (row in selected_rows) == (overlaps[row, higher_rows] <= iou_threshold).all()


@pytest.mark.parametrize(
    "matrix",
    [AFFINE_MATRIX, AFFINE_MATRIX[None], 5 * np.vstack([AFFINE_MATRIX, (0, 0, 1)])],
    ids=["affine", "affine per box", "homography"],
)
def test_warp_boxes_applies_the_transform(matrix):
    assert np.allclose(warp_boxes(to_boxes([1, 2, 3, 4]), matrix), [[3, 5, 6, 12]])
