"""Three small annotated images, for the tests of box transfer."""

from helpers.synthetic_images import draw_ellipses, make_background
from kod_proposals.core.boxes import to_boxes

_LAYOUTS = [[(30, 40, 70, 50), (200, 130, 60, 80)], [(130, 20, 90, 90)], [(20, 150, 120, 60), (240, 30, 50, 50)]]
# Pairs of an image and its boxes. `data/database-1.sqlite` holds the same three.
ANNOTATED_SCENES = [
    (draw_ellipses(make_background(320, 240, seed), boxes), to_boxes(boxes)) for seed, boxes in enumerate(_LAYOUTS)
]
