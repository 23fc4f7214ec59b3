"""Synthetic scenes for the complete pipeline: printed cartons on a shelf, recorded by a shaking camera.

A world image shows all of the scene, and a frame is a window of it. A world box is in the world image's pixels.
"""

import cv2
import numpy as np
from skimage import data

from helpers.synthetic_images import make_background
from kod_proposals.core.boxes import iou
from kod_proposals.io.recording import Shot

FRAME_WIDTH_PX = 640
FRAME_HEIGHT_PX = 360
FRAME_RATE_HZ = 5
CAMERA_Y_PX = 20  # The world image extends this far above and below the frame.
SHELF_Y_PX = 260
CARTON_BOTTOM_Y_PX = 280
MATCH_IOU_THRESHOLD = 0.6
PHOTOGRAPHS = [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in (data.coffee(), data.chelsea(), data.rocket())]


def make_wall_image(width, seed=0):
    """Return a world image of a light wall above a brown shelf."""
    texture = make_background(width, FRAME_HEIGHT_PX + 2 * CAMERA_Y_PX, seed)
    image = cv2.addWeighted(texture, 0.35, np.full_like(texture, 200), 0.7, 0)
    image[SHELF_Y_PX:] = image[SHELF_Y_PX:] * np.array([0.45, 0.62, 0.8])
    return image


def make_carton_image(seed, colour=None, size=(80, 120)):
    """Return the front of a carton of `size` (width, height). The `seed` determines its print and default colour."""
    generator = np.random.default_rng(seed)
    width, height = size
    if colour is None:
        colour = generator.integers(20, 235, 3)
    image = np.full((height, width, 3), colour, np.uint8)
    photograph = PHOTOGRAPHS[seed % len(PHOTOGRAPHS)]
    y, x = generator.integers(0, 120, 2)
    print_area = image[height // 3 : height - 12, 10 : width - 10]
    print_area[:] = cv2.resize(photograph[y : y + 180, x : x + 250], print_area.shape[1::-1])
    word = "".join(generator.choice(list("ABEKMORSTZ"), 3))
    cv2.putText(image, word, (8, 28), cv2.FONT_HERSHEY_DUPLEX, 0.9, generator.integers(0, 255, 3).tolist(), 2)
    return cv2.rectangle(image, (0, 0, width, height), (40, 40, 40), 1)


def paste_on_shelf(world, image, x):
    """Paste `image` into `world`, standing on the shelf with its left edge at `x`. Return its world box."""
    height, width = image.shape[:2]
    y = CARTON_BOTTOM_Y_PX - height
    world[y : y + height, x : x + width] = image
    return np.array([x, y, width, height], float)


def render_frames(get_world_image, positions, seed=0, sensing=None):
    """Yield an (input frame, box offset) pair for each camera x of `positions`, with shake, flicker and noise.

    `get_world_image` takes the frame number. A world box plus the (4,) box offset is the box in the frame.
    """
    generator = np.random.default_rng(seed)
    for frame_number, x in enumerate(positions):
        shift = np.array([-x, -CAMERA_Y_PX]) + 4 * np.sin(np.array([0.9, 0.7]) * frame_number + seed)
        matrix = np.column_stack([np.eye(2), shift])
        image = cv2.warpAffine(
            get_world_image(frame_number), matrix, (FRAME_WIDTH_PX, FRAME_HEIGHT_PX), borderMode=cv2.BORDER_REPLICATE
        )
        noise = generator.standard_normal((FRAME_HEIGHT_PX, FRAME_WIDTH_PX, 1), np.float32).repeat(3, 2)
        gain = 1 + 0.03 * np.sin(frame_number)
        image = cv2.addWeighted(image, gain, noise, 2, 0, dtype=cv2.CV_8U)
        yield Shot(image, frame_number * 10**9 // FRAME_RATE_HZ, sensing=sensing), np.append(shift, (0, 0))


def run_and_match_ids(pipeline, frames, world_boxes):
    """Run `pipeline` on (input frame, box offset) pairs.

    Return, for each of `world_boxes`, the listed id that matched it on the most frames or None; and all events.
    """
    shots, offsets = zip(*frames, strict=True)
    steps = list(pipeline.run(shots))
    offsets_by_frame = {
        (step.frame.sensing.camera, step.frame.number): offset for step, offset in zip(steps, offsets, strict=True)
    }
    inventory = pipeline.consolidator.inventory
    candidate_ids = [None]
    match_counts = [np.zeros(len(world_boxes))]
    for record in inventory.ranking():
        observed_boxes = []
        for camera, rows in inventory.sightings(record.id).items():
            observed_boxes += [row["box"] - offsets_by_frame[camera, row["frame"]] for row in rows]
        candidate_ids.append(record.id)
        match_counts.append((iou(world_boxes, observed_boxes) > MATCH_IOU_THRESHOLD).sum(1))
    matched_ids = [candidate_ids[index] for index in np.argmax(match_counts, 0)]
    return matched_ids, [event for step in steps for event in step.events]
