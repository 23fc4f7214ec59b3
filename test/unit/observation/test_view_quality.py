"""Truncation, small size, blur and occlusion each lower a view's usability."""

import cv2
import numpy as np
import pytest
from helpers.synthetic_images import IMAGE_SIZE_PX, make_background

from kod_proposals.observation.view_quality import compute_usability
from kod_proposals.sensing.frames import Frame

IMAGE = make_background(*IMAGE_SIZE_PX)
REFERENCE_BOX = (100, 80, 60, 60)


def rate_first_box(boxes, image=IMAGE):
    frame = Frame(0, 0, 0, image, image, True)
    return compute_usability(frame, np.array(boxes, float), np.full(len(boxes), 0.5))[0]


@pytest.mark.parametrize(
    ("boxes", "max_ratio"),
    [([(0, 80, 60, 60)], 0.7), ([(100, 80, 25, 25)], 0.8), ([REFERENCE_BOX, (110, 100, 80, 80)], 0.8)],
    ids=["truncated", "small", "occluded"],
)
def test_a_poorly_framed_view_is_less_usable(boxes, max_ratio):
    assert rate_first_box(boxes) < max_ratio * rate_first_box([REFERENCE_BOX])


def test_a_blurred_view_is_less_usable():
    blurred_image = cv2.blur(cv2.blur(IMAGE, (11, 1)), (11, 1))
    assert rate_first_box([REFERENCE_BOX], blurred_image) < rate_first_box([REFERENCE_BOX])
