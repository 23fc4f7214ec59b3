"""Synthetic scenes whose objects' boxes are known."""

import cv2
import numpy as np

from kod_proposals.io.recording import Shot

IMAGE_SIZE_PX = 320, 240
OBJECT_COLOURS = [(30, 30, 220), (40, 200, 40), (220, 80, 20), (20, 210, 230), (200, 40, 200), (230, 220, 40)]


def make_background(width=900, height=400, seed=0):
    """Return a grey BGR image with a fine and a coarse random texture."""
    noise = np.random.default_rng(seed).normal(size=(height, width)).astype(np.float32)
    grey = 120 + 35 * cv2.GaussianBlur(noise, (0, 0), 2) + 120 * cv2.GaussianBlur(noise, (0, 0), 9)
    return cv2.cvtColor(grey.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2BGR)


def draw_ellipses(image, boxes, colours=OBJECT_COLOURS):
    """Return a copy of `image` with a filled ellipse in each box."""
    image = image.copy()
    for (x, y, width, height), colour in zip(boxes, colours, strict=False):
        centre = (x + width / 2 - 0.5, y + height / 2 - 0.5)
        cv2.ellipse(image, (centre, (width, height), 0), colour, cv2.FILLED)
    return image


def render_panning_frames(world, boxes, offsets, rate_hz=30):
    """Yield the crop of the image `world` at each (x, y) offset as an input frame, with `boxes` in its pixels."""
    for number, (x, y) in enumerate(offsets):
        image = np.ascontiguousarray(world[y : y + IMAGE_SIZE_PX[1], x : x + IMAGE_SIZE_PX[0]])
        yield Shot(image, round(number * 1e9 / rate_hz)), np.array(boxes, float) - (x, y, 0, 0)
