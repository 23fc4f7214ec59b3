"""Conversions between masks and image pixels."""

import numpy as np

from kod_proposals.masks import MASK_SIZE, extract_box_and_mask, sample_at_mask_cells, to_region

IMAGE = np.arange(40 * 50).reshape(40, 50)


def test_a_region_survives_the_round_trip_through_its_mask():
    y, x = np.indices((100, 120))
    expected_region = (x - 60) ** 2 / 4 + (y - 40) ** 2 < 400
    box, mask = extract_box_and_mask(expected_region)
    region = to_region(mask, box, (0, 0, 120, 100)) > 0
    assert (region & expected_region).sum() / (region | expected_region).sum() > 0.95


def test_sampling_returns_the_pixel_under_each_cell():
    boxes = np.array([[10.0, 5, MASK_SIZE, MASK_SIZE]])
    expected_pixels = IMAGE[5 : 5 + MASK_SIZE, 10 : 10 + MASK_SIZE]
    assert np.array_equal(sample_at_mask_cells(IMAGE, boxes)[0], expected_pixels)
    assert np.array_equal(sample_at_mask_cells(IMAGE, boxes, stride=2)[0], expected_pixels[::2, ::2])


def test_sampling_outside_the_image_returns_the_nearest_border_pixel():
    assert (sample_at_mask_cells(IMAGE, np.array([[100.0, -30, 10, 10]])) == IMAGE[0, -1]).all()
